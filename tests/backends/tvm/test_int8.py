"""The int8 products: their error, the bound on their sums, and which operators get them."""

import math
import random
import re

import pytest
import torch
from accel_backends.tvm.cpu.kernels import winograd_tiles
from accel_backends.tvm.cpu.passes import mixed_precision
from torch import nn
from torch.nn import functional

from tests.backends.tvm.harness import (
    TOLERANCE,
    Built,
    Harness,
    Lambda,
    compiler_for,
    eager,
    error,
    side_by_side,
)
from tests.backends.tvm.test_targets import innermost_loops


def arithmetics(built: Built) -> list[str]:
    steps = built.program.plan.steps
    return [step.attrs["arithmetic"] for step in steps if step.attrs.get("flops")]


@pytest.fixture(params=["this width", "the other width"])
def any_width(request: pytest.FixtureRequest, harness: Harness) -> Harness:
    if request.param == "the other width":
        request.getfixturevalue("other_width")
    return harness


def test_layers(any_width: Harness, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(winograd_tiles.WEIGHT_LIMITS["int16"], "f4", 0)
    pick = random.Random(0).randint
    sizes = [(pick(1, 2), pick(6, 130), 8 * pick(16, 90) + pick(1, 7)) for _ in range(8)]
    sizes += [(1, 3, 577), (2, 45, 9, 11), (1, 131, 9, 11)]
    layers = [nn.Linear(size[2], 8 * pick(16, 40) + 3) for size in sizes[:-2]]
    layers += [nn.Conv2d(45, 131, 3, 2, 1), nn.Conv2d(131, 139, 3, padding=1)]
    built = any_width.check(side_by_side(layers), *map(torch.randn, sizes), precision="int8")
    assert arithmetics(built) == ["int8"] * len(layers)
    assert {"Gemm", "MatVec", "Winograd"} <= set(built.steps)


@pytest.mark.parametrize("size", [42, 128])
def test_attention_scores(any_width: Harness, size: int) -> None:
    inputs = [torch.randn(1, 2, tokens, size) for tokens in (70, 401, 401)]
    module = Lambda(functional.scaled_dot_product_attention)
    assert arithmetics(any_width.check(module, *inputs, precision="int8")) == ["int8"]


def test_what_int8_would_not_speed_up_keeps_its_precision(harness: Harness) -> None:
    width = mixed_precision.MIN_INT8_WIDTH
    layers = [nn.Linear(width - 1, 256), nn.Linear(256, width - 1), nn.Conv2d(256, 256, 3)]
    inputs = [torch.randn(size) for size in ((9, width - 1), (9, 256), (1, 256, 5, 5))]
    built = harness.check(side_by_side(layers), *inputs, precision="int8")
    assert arithmetics(built) == ["int16"] * 3


@pytest.mark.parametrize("channels", [128, 131, 4099])
def test_rows_parallel_to_the_weights_do_not_overflow(any_width: Harness, channels: int) -> None:
    """Each count of equal values meets another of the bounds, in one half of the words or both."""
    places = torch.arange(channels)
    counts = torch.arange(1, 65)[:, None] * 2
    rows = torch.cat([places < counts, (places < 2 * counts) & (places % 4 < 2)]).float()
    rows = torch.cat([rows, torch.ones(1, channels), torch.randn(1, channels).sign()])
    x = torch.cat([rows, -rows])
    linear = nn.Linear(channels, len(x), bias=False)
    linear.weight.data.copy_(x)
    built = any_width.build(linear, x, precision="int8")
    assert arithmetics(built) == ["int8"]
    # Equal values all round the same way, by up to half a step in 24 and in 20.
    torch.testing.assert_close(built.unmoved(x)[0], x @ x.T, rtol=0.5 / 24 + 0.5 / 20, atol=1.0)


def test_an_outlier_costs_only_its_own_group(harness: Harness) -> None:
    linear, x = nn.Linear(1024, 128, bias=False), torch.randn(8, 1024)
    x[:, 5], linear.weight.data[:, :256] = 1e4, 0
    built = harness.build(linear, x, precision="int8")
    assert error(built.unmoved(x)[0], eager(linear, x)[0]) < TOLERANCE["int8"]


@pytest.mark.parametrize("channels", [256, 448])
def test_rotation_spreads_outliers_and_offsets(any_width: Harness, channels: int) -> None:
    linear, x = nn.Linear(channels, 128, bias=False), torch.randn(3, 32, channels)
    x[1, :, 5::128] *= 30
    x[2] += 30
    (result,) = any_width.build(linear, x, precision="int8").unmoved(x)
    usual, *others = map(error, result, eager(linear, x)[0])
    assert usual < 2.5e-2 and max(others) < 1.25 * usual


def test_extreme_values(harness: Harness) -> None:
    linear, x = nn.Linear(131, 131), torch.randn(9, 131)
    built = harness.build(linear, x, precision="int8")
    for scale in (0.0, 1e-30, 1e-12, 1e12, 1e30):
        assert error(built(x * scale)[0], eager(linear, x * scale)[0]) < TOLERANCE["int8"]
    for value in (math.nan, math.inf, -math.inf):
        for channel in (0, 1, 2, 3, 130):
            spoiled = x.clone()
            spoiled[4, channel] = value
            assert not built(spoiled)[0][4].isfinite().any() and built.doubted
    for channel in (0, 2):
        linear.weight.data[channel, channel] = math.nan
    assert harness.build(linear, x, precision="int8")(x)[0][:, [0, 2]].isnan().all()


@pytest.mark.parametrize(
    ("processor", "dot"),
    [
        ("haswell", "vpmaddubsw.*ymm"),
        ("alderlake", "vpdpbusd.*ymm"),
        ("skylake-avx512", "vpmaddubsw.*zmm"),
        ("cascadelake", "vpdpbusd.*zmm"),
    ],
)
def test_each_instruction_set(harness: Harness, processor: str, dot: str) -> None:
    compiler = compiler_for("int8", f"llvm -mcpu={processor}")
    linear, x = nn.Linear(128, 128), torch.randn(9, 128)
    built = harness.build(linear, x, compiler=compiler)
    loops = innermost_loops(built.folder / "kernels.tar")
    tile = max(loops, key=lambda loop: sum(bool(re.search(dot, line)) for line in loop))
    assert sum(bool(re.search(dot, line)) for line in tile) >= 12
    assert not [line for line in tile if re.search(r"[yz]mm\d+,.*\(%r[sb]p\)$", line)]
    if not compiler.missing_hardware:
        assert error(built(x)[0], eager(linear, x)[0]) < TOLERANCE["int8"]
