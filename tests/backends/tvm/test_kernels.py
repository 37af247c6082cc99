"""Each kernel family against eager, over seeded random sizes that leave tails."""

import random

import pytest
import torch
from accel_backends.tvm.cpu.kernels import winograd_tiles
from torch import nn
from torch.nn import functional

from tests.backends.tvm.harness import Built, Harness, Lambda, eager, error, side_by_side

ARITHMETIC = {"fp32": "fp32", "auto": "int16"}


def randomised(norm: nn.Module) -> nn.Module:
    for weight in norm.parameters():
        nn.init.normal_(weight)
    return norm


def attention_arithmetics(built: Built) -> set[str]:
    steps = zip(built.steps, built.program.plan.steps, strict=True)
    return {step.attrs["arithmetic"] for name, step in steps if name == "Attention"}


def test_linear(harness: Harness, precision: str) -> None:
    pick = random.Random(0).randint
    sizes = [(pick(1, 3), pick(1, 230), pick(1, 300), pick(1, 300)) for _ in range(12)]
    sizes += [(1, 6, 1, 1), (2, 300, 128, 128), (1, 200, 2600, 48)]
    few = [(1, 1, 1, 1), (1, 1, 64, 640), (2, 1, 577, 1531), (1, 5, 300, 290)]
    sizes += few
    layers = [nn.Linear(channels, columns) for *_, channels, columns in sizes]
    inputs = [torch.randn(size[:3]) for size in sizes]
    built = harness.check(side_by_side(layers), *inputs, precision=precision)
    assert built.steps == ["Gemm"] * (len(sizes) - len(few)) + ["MatVec"] * len(few)
    assert {packing["arithmetic"] for packing in built.packings} == {ARITHMETIC[precision]}
    assert built.program.library_share == 0


@pytest.mark.parametrize("width", [37, 160])
def test_gated_linear(harness: Harness, precision: str, width: int) -> None:
    def geglu(linear: nn.Module, x: torch.Tensor) -> torch.Tensor:
        value, gate = linear(x).chunk(2, dim=-1)
        return value * functional.gelu(gate)

    module = Lambda(geglu, nn.Linear(48, 2 * width))
    assert harness.check(module, torch.randn(2, 53, 48), precision=precision).steps == ["Gemm"]
    assert harness.check(module, torch.randn(2, 1, 48), precision=precision).steps == ["MatVec"]


def test_direct_convolution(harness: Harness, precision: str) -> None:
    pick = random.Random(1).randint

    def pair(low: int, high: int) -> tuple[int, int]:
        return pick(low, high), pick(low, high)

    layers = [
        nn.Conv2d(pick(1, 15), pick(1, 70), pair(1, 4), pair(1, 3), pair(0, 2), pair(1, 2))
        for _ in range(12)
    ]
    layers += [nn.Conv2d(32, 48, 3, 2, 1), nn.Conv2d(32, 48, 1), nn.Conv2d(16, 16, 1, padding=1)]
    inputs = [torch.randn(pick(1, 2), conv.in_channels, *pair(7, 20)) for conv in layers]
    built = harness.check(side_by_side(layers), *inputs, precision=precision)
    assert built.steps.count("Gemm") == len(layers)
    assert built.program.library_share == 0


def test_a_window_over_pixels_that_do_not_lie_end_to_end(harness: Harness) -> None:
    def sliced(first: nn.Module, second: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return second(first(x)[:, :3])

    module = Lambda(sliced, nn.Conv2d(3, 5, 1), nn.Conv2d(3, 7, 5, 2, 2))
    assert harness.check(module, torch.randn(2, 3, 17, 19)).steps.count("Gemm") == 2


@pytest.mark.parametrize("upsampled", [False, True])
@pytest.mark.parametrize("tile", ["f2", "f4"])
def test_winograd(
    harness: Harness, precision: str, tile: str, upsampled: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(winograd_tiles.WEIGHT_LIMITS, ARITHMETIC[precision], {tile: 2**30})
    pick = random.Random(2).randint
    sizes = [(pick(1, 3), 16 * pick(1, 4) + 3, pick(1, 30), pick(1, 30)) for _ in range(8)]
    sizes += [(1, 19, 1, 1), (1, 19, 3, 260)]
    layers: list[nn.Module] = []
    for _, channels, *picture in sizes:
        padding = 1 if upsampled or min(picture) < 3 else pick(0, 2)
        conv = nn.Conv2d(channels, 16 * pick(0, 9) + pick(1, 7), 3, padding=padding)
        layers.append(nn.Sequential(nn.Upsample(scale_factor=2), conv) if upsampled else conv)
    built = harness.check(side_by_side(layers), *map(torch.randn, sizes), precision=precision)
    assert built.steps.count("Winograd") == len(sizes)
    assert "image.resize2d" not in built.steps
    assert {packing["scheme"] for packing in built.packings} == {tile + "up" * upsampled}


@pytest.mark.parametrize(("key_size", "value_size"), [(40, 40), (64, 64), (7, 13)])
def test_attention(harness: Harness, precision: str, key_size: int, value_size: int) -> None:
    pick = random.Random(key_size).randint
    inputs = []
    for keys in (1, 77, 192, 257, 384, pick(385, 700)):
        batch, heads, queries = pick(1, 2), pick(1, 3), pick(1, 300)
        for tokens, size in ((queries, key_size), (keys, key_size), (keys, value_size)):
            inputs.append(torch.randn(batch, heads, tokens, size))

    def attend(*x: torch.Tensor) -> list[torch.Tensor]:
        return [functional.scaled_dot_product_attention(*x[i : i + 3]) for i in range(0, len(x), 3)]

    built = harness.check(Lambda(attend), *inputs, precision=precision)
    assert built.steps.count("Attention") == 6
    assert attention_arithmetics(built) == {ARITHMETIC[precision]}


def test_attention_with_a_sink_and_a_faint_tail(harness: Harness, precision: str) -> None:
    """One key takes much of the weight, and the many small weights must still add up."""
    q, k, v = torch.randn(3, 1, 2, 1000, 40)
    q[..., 0], k[..., 0], k[:, :, 500, 0] = 6.0, 0.0, 8.0
    harness.check(Lambda(functional.scaled_dot_product_attention), q, k, v + 1, precision=precision)


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_keys_that_share_a_large_offset(harness: Harness, precision: str) -> None:
    q, k, v = torch.randn(3, 1, 2, 400, 42)
    k = k + 100 * torch.randn(2, 1, 42)
    harness.check(Lambda(functional.scaled_dot_product_attention), q, k, v, precision=precision)


@pytest.mark.parametrize("shape", [(2, 3, 21, 200), (2, 1, 1, 200), (1, 3, 1, 200), (21, 200)])
def test_attention_masks(harness: Harness, precision: str, shape: tuple[int, ...]) -> None:
    def attend(q, k, v, keep, bias):
        masks = keep, bias, keep[..., :1]
        return [functional.scaled_dot_product_attention(q, k, v, mask) for mask in masks]

    q, (k, v) = torch.randn(2, 3, 21, 40), torch.randn(2, 2, 3, 200, 40)
    keep = torch.rand(shape) > 0.4
    keep.view(-1, 200)[0, :195] = False  # a whole block of keys
    keep.view(-1, 200)[1:2] = False  # a whole query
    bias = torch.randn(shape).masked_fill(~keep, torch.finfo(torch.float32).min)
    built = harness.check(Lambda(attend), q, k, v, keep, bias, precision=precision)
    assert built.steps.count("Attention") == 3
    assert attention_arithmetics(built) == {ARITHMETIC[precision]}


@pytest.mark.parametrize("scale", [None, 0.5, -0.25])
def test_causal_attention_and_its_scale(harness: Harness, scale: float | None) -> None:
    def attend(*x: torch.Tensor) -> torch.Tensor:
        return functional.scaled_dot_product_attention(*x, is_causal=True, scale=scale)

    q, (k, v) = torch.randn(1, 2, 205, 16), torch.randn(2, 1, 2, 199, 16)
    built = harness.build(Lambda(attend), q, k, v)
    # By the definition, since eager's own kernel gives NaN for a negative scale.
    scores = (q @ k.mT * (scale or 16**-0.5)).masked_fill(torch.ones(205, 199).triu(1) > 0, -1e30)
    assert error(built(q, k, v)[0], scores.softmax(-1) @ v) < 1e-5
    assert "Attention" in built.steps


@pytest.mark.usefixtures("causal_with_a_mask")
@pytest.mark.parametrize("shape", [(2, 1, 1, 70), (1, 3, 70, 70), (70, 70)])
def test_causal_attention_with_a_mask(harness: Harness, shape: tuple[int, ...]) -> None:
    def attend(q, k, v, *masks):
        return [functional.scaled_dot_product_attention(q, k, v, m, is_causal=True) for m in masks]

    q, k, v = torch.randn(3, 2, 3, 70, 16)
    built = harness.check(Lambda(attend), q, k, v, torch.rand(shape) > 0.5, torch.randn(shape))
    assert built.steps.count("Attention") == 2


def test_row_norms(harness: Harness) -> None:
    pick = random.Random(3).randint
    sizes = [(pick(1, 3), pick(1, 40), pick(2, 200)) for _ in range(6)] + [(2, 5, 64)] * 2
    layers = [
        randomised((nn.LayerNorm, nn.RMSNorm)[i % 2](size[2], eps=1e-5))
        for i, size in enumerate(sizes)
    ]
    built = harness.check(side_by_side(layers), *map(torch.randn, sizes))
    assert sorted(built.steps) == ["Pointwise"] * 8 + ["RowStatistics"] * 8


def test_group_norm(harness: Harness) -> None:
    pick = random.Random(4).randint
    groups = [(pick(1, 8), pick(1, 12)) for _ in range(8)] + [(32, 4)]
    layers = [randomised(nn.GroupNorm(count, count * size)) for count, size in groups]
    inputs = [torch.randn(pick(1, 2), n.num_channels, pick(2, 70), pick(2, 70)) for n in layers]
    built = harness.check(side_by_side(layers), *inputs)
    assert built.steps.count("GroupAffine") == len(layers)


@pytest.mark.parametrize("norm", [nn.LayerNorm(48), nn.GroupNorm(4, 48)])
def test_norms_of_a_mean_far_above_the_spread(harness: Harness, norm: nn.Module) -> None:
    x = torch.randn(2, 48, 48, 48) + 1000
    exact = functional.layer_norm if isinstance(norm, nn.LayerNorm) else functional.group_norm
    expected = exact(x.double(), (48,) if isinstance(norm, nn.LayerNorm) else 4)
    assert error(harness.build(norm, x)(x)[0], expected) < 2e-4  # the inputs' own step is 6e-5


@pytest.mark.parametrize(
    "activation", [nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Sigmoid(), nn.ReLU()], ids=str
)
def test_activations_over_their_whole_range(harness: Harness, activation: nn.Module) -> None:
    sizes = torch.cat([torch.linspace(0, 12, 500), torch.logspace(-30, 30, 501)])
    x = torch.stack([sizes, -sizes])
    built = harness.build(activation, x)
    assert built.steps == ["Pointwise"]
    torch.testing.assert_close(built(x)[0], activation(x.double()).float(), rtol=2e-6, atol=5e-7)


def test_the_sine_over_its_whole_range(harness: Harness) -> None:
    sizes = torch.cat([torch.linspace(0, 2e4, 5000), torch.logspace(-30, 38, 501)])
    x = torch.stack([sizes, -sizes, sizes * torch.inf])[None]
    built = harness.build(Lambda(torch.sin), x)
    assert built.steps == ["Pointwise"]
    expected = x.double().sin().float()
    torch.testing.assert_close(built(x)[0], expected, rtol=0, atol=3e-7, equal_nan=True)


def test_pointwise_broadcasts(harness: Harness) -> None:
    shapes = [(3, 4, 5, 19), (19,), (3, 1, 1, 19), (4, 5, 1), (1,), (), (4, 1, 19), (3, 1, 1, 1)]
    module = Lambda(lambda x, *others: [(x - y) * (y + 2) for y in others])
    assert "Pointwise" in harness.check(module, *map(torch.randn, shapes)).steps


@pytest.mark.parametrize("threads", [1, 3, 32])
def test_results_do_not_depend_on_the_thread_count(harness: Harness, threads: int) -> None:
    module = nn.Sequential(nn.Conv2d(19, 70, 3, padding=1), nn.GroupNorm(7, 70), nn.Linear(31, 9))
    x = torch.randn(1, 19, 33, 31)
    built, before = harness.build(module, x, precision="auto"), torch.get_num_threads()
    expected = built(x)[0]
    torch.set_num_threads(threads)
    try:
        assert torch.equal(built(x)[0], expected)
    finally:
        torch.set_num_threads(before)
    assert error(expected, eager(module, x)[0]) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_transpositions(harness: Harness, dtype: torch.dtype) -> None:
    def turned(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return [x[:, 1:, 2:].mT.contiguous() for x in inputs]

    shapes = (1, 17, 9001), (3, 2050, 35), (2, 300, 515), (1, 8200, 18)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    built = harness.build(Lambda(turned), *inputs)
    assert all(map(torch.equal, built(*inputs), turned(*inputs)))
    assert built.steps.count("Transpose") == len(shapes)
