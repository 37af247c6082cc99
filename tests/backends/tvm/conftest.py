from collections.abc import Iterator
from dataclasses import replace

import pytest
import torch
from accel_backends.tvm.cpu import isa
from accel_backends.tvm.cpu.kernels import product, thread
from accel_backends.tvm.host import host_features
from accel_backends.tvm.tir import builder
from tvm import tirx

from tests.backends.tvm.harness import Harness

HOST = isa.best_instruction_set(host_features())


@pytest.fixture(scope="session")
def any_harness(tmp_path_factory: pytest.TempPathFactory) -> Harness:
    """One kernel cache serves the whole run."""
    return Harness(tmp_path_factory.mktemp("tvm"))


@pytest.fixture
def harness(any_harness: Harness) -> Harness:
    if HOST is None:
        pytest.skip("the kernel templates need AVX2")
    return any_harness


@pytest.fixture(autouse=True)
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["fp32", "auto"])
def precision(request: pytest.FixtureRequest) -> str:
    return request.param


def _spelled_out_dot(dtype: str, name: str, total: builder.Expr, *pairs: builder.Expr) -> object:
    """vpdpwssd and vpdpbusd in shifts and multiplications, which LLVM can lower at any width."""
    left, right = (builder.let(thread.as_int(thread.as_float(pair))) for pair in pairs)
    bits = 8 if "vpdpbusd" in name else 16

    def splat(value: int) -> builder.Expr:
        return tirx.Broadcast(tirx.const(value, "int32"), thread.lanes_of(left))

    for shift in range(0, 32, bits):
        a, b = ((word << splat(shift)) >> splat(32 - bits) for word in (left, right))
        total += (a & splat(0xFF) if bits == 8 else a) * b
    return total


@pytest.fixture
def other_width(harness: Harness, monkeypatch: pytest.MonkeyPatch) -> int:
    """Build for the vector width that this processor would not choose, and return its panel."""
    assert HOST
    widest, *_, narrowest = isa.INSTRUCTION_SETS
    chosen = narrowest
    if HOST.lanes == narrowest.lanes:
        chosen = replace(widest, name="16 lanes on avx2", features=narrowest.features)
        monkeypatch.setattr(product, "intrinsic", _spelled_out_dot)
    monkeypatch.setattr(isa, "INSTRUCTION_SETS", (chosen,))
    return chosen.panel
