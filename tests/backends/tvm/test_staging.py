"""Small inputs and outputs are copied, and large ones are used where they lie."""

import pytest
import torch
from accel_backends.tvm.runtime import program
from torch import nn

from tests.backends.tvm.harness import Harness, Lambda, eager, error


@pytest.mark.parametrize("limit", [0, 2500, program.STAGED_BYTES])
def test_results_are_the_same_either_way(
    harness: Harness, monkeypatch: pytest.MonkeyPatch, limit: int
) -> None:
    monkeypatch.setattr(program, "STAGED_BYTES", limit)
    module = Lambda(lambda linear, x: [linear(x), x.cumsum(0).mT], nn.Linear(32, 48))
    x = torch.randn(2, 9, 32)
    built, expected = harness.check(module, x), eager(module, x)
    first = built(x.mT.contiguous().mT)
    with torch.inference_mode():
        later = built(x * 2)
    assert not any(result.is_inference() for result in later)
    assert all(error(*pair) < 1e-5 for pair in zip(first, expected, strict=True))
