"""Extreme values, and the bound that keeps int16 products from overflowing."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.backends.tvm.harness import Harness, Lambda, eager, error

# Each takes (2, 19, 18, 19).
LAYERS = {
    "linear": lambda: nn.Linear(19, 21),
    "direct": lambda: nn.Conv2d(19, 21, 3, 2, 1),
    "winograd": lambda: nn.Conv2d(19, 21, 3, padding=1),
    "activated": lambda: nn.Sequential(nn.ReLU(), nn.Linear(19, 21), nn.Sigmoid()),
    "group norm": lambda: nn.GroupNorm(1, 19),
    "layer norm": lambda: nn.LayerNorm(19),
    "rms norm": lambda: nn.RMSNorm(19, eps=1e-6),
    "activations": lambda: Lambda(
        lambda x: [functional.silu(x), functional.gelu(x), x.relu(), x.sigmoid()]
    ),
}


def assert_never_silently_wrong(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """A result may be not finite where eager's is, since accel then redoes the call."""
    assert not actual[~expected.isfinite()].isfinite().any()
    if actual.isfinite().all():
        assert error(actual, expected) < 2e-3


@pytest.mark.parametrize("name", LAYERS)
def test_extreme_inputs(harness: Harness, precision: str, name: str) -> None:
    module, x = LAYERS[name](), torch.randn(2, 19, 18, 19)
    built = harness.build(module, x, precision=precision)
    for scale in (0.0, 1e-12, 1e12):
        for actual, expected in zip(built(x * scale), eager(module, x * scale), strict=True):
            assert error(actual, expected) < 2e-3
    for value in (math.nan, math.inf, -math.inf):
        for place in ((0, 0, 0, 0), (1, 18, 17, 18), (1, 7, 8, 9)):
            spoiled = x.clone()
            spoiled[place] = value
            for actual, expected in zip(built(spoiled), eager(module, spoiled), strict=True):
                assert_never_silently_wrong(actual, expected)
    assert all(result.isfinite().all() for result in built(x))


@pytest.mark.parametrize("scale", [1e-30, 1e-22, 1e-18, 1e19, 1e30])
@pytest.mark.parametrize("scaled", ["input", "weight"])
def test_values_whose_squares_leave_fp32(harness: Harness, scale: float, scaled: str) -> None:
    linear, x = nn.Linear(19, 21, bias=False), torch.randn(2, 18, 19)
    (x if scaled == "input" else linear.weight.data).mul_(scale)
    actual, expected = harness.build(linear, x, precision="auto")(x)[0], eager(linear, x)[0]
    assert error(actual, expected) < 2e-3


@pytest.mark.parametrize("operand", range(3))
def test_attention_passes_on_what_is_not_finite(
    harness: Harness, precision: str, operand: int
) -> None:
    module, x = Lambda(functional.scaled_dot_product_attention), torch.randn(3, 1, 2, 300, 40)
    built = harness.build(module, *x.clone().unbind(), precision=precision)
    assert torch.equal(built(*torch.zeros_like(x))[0], torch.zeros_like(x[0]))
    for value in (math.nan, math.inf, -math.inf):
        for token in (0, 191, 299):
            spoiled = x.clone()
            spoiled[operand, 0, 1, token, 39] = value
            q, k, v = spoiled
            assert_never_silently_wrong(built(q, k, v)[0], (q @ k.mT / 40**0.5).softmax(-1) @ v)


@pytest.mark.parametrize("layer", ["linear", "winograd"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_weight_that_is_not_finite(harness: Harness, layer: str, value: float) -> None:
    module, x = LAYERS[layer](), torch.randn(2, 19, 18, 19)
    module.weight.data.view(-1)[4] = value
    built = harness.build(module, x, precision="auto")
    assert_never_silently_wrong(built(x)[0], eager(module, x)[0])


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 64, 30_000])
def test_rows_parallel_to_the_weights_do_not_overflow(harness: Harness, channels: int) -> None:
    """These meet the Cauchy-Schwarz bound, and the one-hot row meets int16's own."""
    one_hot = functional.one_hot(torch.tensor(0), channels).float()
    rows = torch.stack([torch.ones(channels), torch.randn(channels).sign(), one_hot])
    x = torch.cat([rows, -rows])
    linear = nn.Linear(channels, len(x), bias=False)
    linear.weight.data.copy_(x)
    actual = harness.build(linear, x, precision="auto").unmoved(x)[0]
    # Each of n equal values is rounded the same way, by up to sqrt(n) / 64000 of itself.
    torch.testing.assert_close(actual, x @ x.T, rtol=math.sqrt(channels) / 32000 + 1e-6, atol=0.02)


def test_equal_attention_weights_on_equal_values_do_not_overflow(harness: Harness) -> None:
    q, k, v = (torch.ones(1, 1, 1000, 40) for _ in range(3))
    harness.check(Lambda(functional.scaled_dot_product_attention), q, k, v, precision="auto")
