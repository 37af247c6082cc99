"""1-D, 3-D and transposed convolutions over seeded random geometry, and what surrounds them."""

import random

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as f

from tests.backends.tvm.harness import Built, Harness, Lambda, eager, error, side_by_side

PLAIN = {1: nn.Conv1d, 3: nn.Conv3d}
TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


def products(built: Built) -> list[str]:
    assert built.program.library_share == 0 and "nn.pad" not in built.steps
    return [step for step in built.steps if step in ("Gemm", "MatVec", "Winograd")]


def causal(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(f.pad(x, (1, 1, 1, 1, 2, 0)))


@pytest.mark.parametrize("rank", PLAIN)
@pytest.mark.filterwarnings("ignore:Using padding=.same.")
def test_direct(harness: Harness, precision: str, rank: int) -> None:
    pick = random.Random(rank).randint

    def each(low: int, high: int) -> list[int]:
        return [pick(low, high) for _ in range(rank)]

    layers = [
        PLAIN[rank](pick(1, 40), pick(8, 70), each(1, 4), each(1, 3), each(0, 2), each(1, 2))
        for _ in range(12)
    ]
    layers += [PLAIN[rank](32, 16, 1), PLAIN[rank](16, 24, 2, 2), PLAIN[rank](5, 9, 4, 1, "same")]
    inputs = [torch.randn(pick(1, 2), layer.in_channels, *each(7, 12)) for layer in layers]
    built = harness.check(side_by_side(layers), *inputs, precision=precision)
    assert len(products(built)) == len(layers)


def test_winograd_in_space(harness: Harness, precision: str) -> None:
    pick = random.Random(0).randint
    layers = [
        nn.Conv3d(
            channels,
            pick(8, 70),
            (pick(1, 4), 3, 3),
            (pick(1, 2), 1, 1),
            (pick(0, 2), pick(0, 2), pick(0, 2)),
            (pick(1, 2), 1, 1),
        )
        for channels in (16, 17, 23, 31, 32, 40, 47, 96)
    ]
    inputs = [
        torch.randn(pick(1, 2), layer.in_channels, pick(7, 9), pick(3, 14), pick(3, 14))
        for layer in layers
    ]
    built = harness.check(side_by_side(layers), *inputs, precision=precision)
    assert products(built) == ["Winograd"] * len(layers)


@pytest.mark.parametrize("rank", TRANSPOSED)
def test_transposed(harness: Harness, precision: str, rank: int) -> None:
    pick, layers = random.Random(rank).randint, []
    for _ in range(10):
        strides = [pick(1, 4) for _ in range(rank)]
        window, padding = ([pick(*span) for _ in strides] for span in ((1, 6), (0, 3)))
        extra = [pick(0, stride - 1) for stride in strides]
        sizes = pick(4, 40), pick(8, 20), window, strides, padding, extra
        layers.append(TRANSPOSED[rank](*sizes))
    usual = (2, 2, 0, 0), (3, 2, 1, 1), (4, 2, 1, 0), (3, 1, 1, 0)
    layers += [TRANSPOSED[rank](16, 32, *geometry, bias=False) for geometry in usual]
    inputs = [
        torch.randn(pick(1, 2), layer.in_channels, *(pick(7, 9) for _ in range(rank)))
        for layer in layers
    ]
    built = harness.check(side_by_side(layers), *inputs, precision=precision)
    assert len(products(built)) == len(layers)


def test_wide_groups(harness: Harness, precision: str) -> None:
    layers = [
        nn.Conv1d(96, 120, 16, padding=8, groups=3),
        nn.Conv2d(130, 64, 3, 2, groups=2, bias=False),
        nn.Conv3d(64, 128, 3, padding=1, groups=2),
    ]
    inputs = [torch.randn(2, x.in_channels, *[6] * len(x.kernel_size)) for x in layers]
    built = harness.check(side_by_side(layers), *inputs, precision=precision)
    assert products(built) == ["Gemm"] * 5 + ["Winograd"] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cached_frames_do_not_pile_up_in_the_arena(harness: Harness, dtype: torch.dtype) -> None:
    def chunk(layers: nn.ModuleList, x: Tensor, *caches: Tensor) -> list[Tensor]:
        kept = []
        for layer, cache in zip(layers, caches, strict=True):
            x = f.silu(x)
            kept.append(x[:, :, -2:].clone())
            x = layer(torch.cat([cache, x], 2))
        return [x, *kept]

    model = Lambda(chunk, nn.ModuleList(nn.Conv3d(16, 16, (3, 1, 1)) for _ in range(12)))
    inputs = [torch.randn(1, 16, frames, 64, 64).to(dtype) for frames in (4, *[2] * 12)]
    built = harness.build(model.to(dtype), *inputs)
    results = built(*inputs)
    for actual, expected in zip(
        results, eager(model.float(), *map(Tensor.float, inputs)), strict=True
    ):
        assert error(actual, expected.to(dtype)) < 1e-4
    assert built.program.plan.arena_bytes <= 5 * inputs[0].float().nbytes


@pytest.mark.parametrize("frames", [1, 2, 5])
def test_a_causal_block_is_two_kernels_and_their_norms(harness: Harness, frames: int) -> None:
    def block(stem: nn.Module, first: nn.Module, second: nn.Module, x: Tensor) -> Tensor:
        x = y = stem(x)
        for layer in (first, second):
            y = causal(layer, f.silu(f.normalize(y) * 4))
        return x + y

    model = Lambda(block, nn.Conv3d(8, 16, 1), nn.Conv3d(16, 16, 3), nn.Conv3d(16, 16, 3))
    built = harness.check(model, torch.randn(2, 8, frames, 9, 10))
    layer = ["RowStatistics", "clamp_max", "Winograd"]
    assert built.steps == ["copy", "Gemm", *layer, *layer, "copy"]
    # A lone frame meets only the last tap in time.
    taps = 9 if frames == 1 else 27
    assert built.program.plan.steps[-2].attrs["flops"] == 2 * (2 * frames * 90) * 16 * 16 * taps


def test_only_the_repeated_frames_are_copied(harness: Harness) -> None:
    def block(stem: nn.Module, layer: nn.Module, x: Tensor) -> Tensor:
        x = f.silu(stem(x))
        return layer(torch.concatenate([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2))

    model = Lambda(block, nn.Conv3d(8, 16, 1), nn.Conv3d(16, 16, 3, padding=(0, 1, 1)))
    steps = harness.check(model, torch.randn(1, 8, 5, 6, 7)).program.plan.steps
    assert {step.out.shape[1] for step in steps[1:-1] if step.op == "copy"} <= {1, 2}


def test_a_pixel_shuffle_between_layers_is_one_copy(harness: Harness) -> None:
    def block(first: nn.Module, second: nn.Module, x: Tensor) -> Tensor:
        apart = first(x).reshape(1, 16, 2, 2, 2, 3, 4, 5)
        return second(apart.permute(0, 1, 5, 2, 6, 3, 7, 4).reshape(1, 16, 6, 8, 10)[:, :, 1:])

    model = Lambda(block, nn.Conv3d(8, 128, 1), nn.Conv3d(16, 16, 1))
    built = harness.check(model, torch.randn(1, 8, 3, 4, 5))
    assert built.steps == ["copy", "Gemm", "copy", "Gemm", "copy"]


def test_lines_keep_channels_last_through_pytorch(harness: Harness) -> None:
    def block(first: nn.Module, second: nn.Module, x: Tensor) -> Tensor:
        return second(f.pad(first(x).cos(), (6, 0)))

    first = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 16, 3))
    built = harness.check(Lambda(block, first, nn.Conv1d(16, 16, 7)), torch.randn(2, 8, 30))
    assert built.steps == ["copy", "Gemm", "aten.cos.default", "Gemm", "copy"]


def test_unit_vectors_of_zeros_and_of_tiny_values(harness: Harness) -> None:
    x = torch.randn(4, 20) * torch.tensor([0, 1e-25, 1e-13, 1e10])[:, None]
    [actual] = harness.build(Lambda(f.normalize), x)(x)
    torch.testing.assert_close(actual, f.normalize(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d])
def test_a_layer_whose_taps_cancel_moves_by_its_name(harness: Harness, kind: type) -> None:
    """It takes differences in time, of a signal that hardly changes."""
    layer = kind(32, 32, (2, 3, 3) if kind is nn.Conv3d else 2, bias=False)
    layer.weight.data[:, :, 1] = -layer.weight.data[:, :, 0]
    x = torch.randn(1, 32, 40, *[6] * (layer.weight.ndim - 3))
    x = x[:, :, :1] * 1000 + x
    model = Lambda(lambda layer, x: layer(x)[:, :, 1:-1], layer)
    built = harness.build(model, x, precision="auto")
    assert error(built(x)[0], eager(model, x)[0]) < 1e-3
    assert list(built.moved) == ["part0"]


@pytest.mark.usefixtures("other_width")
@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_clips_at_the_other_vector_width(harness: Harness, precision: str) -> None:
    model = nn.Sequential(nn.Conv3d(21, 130, 3, padding=1), nn.Conv3d(130, 130, (2, 1, 1)))
    built = harness.check(model, torch.randn(1, 21, 4, 41, 40), precision=precision)
    assert built.steps == ["Transpose", "Winograd", "Gemm", "Transpose"]
