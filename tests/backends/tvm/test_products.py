"""Products of two activations, experts' products and depthwise convolutions."""

import random

import pytest
import torch
import transformers.integrations.moe  # noqa: F401 (it registers the operator)
from torch import Tensor, nn

from tests.backends.tvm.harness import Harness, Lambda, eager, error, side_by_side


def ours(built, kernel: str) -> int:
    assert built.program.library_share == 0
    return built.steps.count(kernel)


def test_batched_products_in_any_layout(harness: Harness) -> None:
    pick, inputs = random.Random(0).randint, []
    turns = [(left, right) for left in (False, True) for right in (False, True)] * 3
    for turned in turns:
        batch, rows, terms, columns = pick(1, 3), pick(6, 230), pick(8, 300), pick(33, 150)
        for shape, turn in zip(((rows, terms), (terms, columns)), turned, strict=True):
            inputs.append(torch.randn(batch, 2, *shape[:: -1 if turn else 1]))

    def products(*inputs: Tensor) -> list[Tensor]:
        sides = [x.mT if turn else x for x, turn in zip(inputs, sum(turns, ()), strict=True)]
        return [left @ right for left, right in zip(sides[::2], sides[1::2], strict=True)]

    built = harness.check(Lambda(products), *inputs)
    assert built.steps == ["BatchedProduct"] * len(turns)


def test_other_spellings(harness: Harness) -> None:
    def products(a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
        return [
            torch.baddbmm(c, a, b, beta=0.5, alpha=-2),
            torch.baddbmm(c * torch.nan, a, b, beta=0),
            torch.addmm(c[0], a[0], b[1]),
            torch.einsum("bik,bkj->jbi", a, b),
            torch.einsum("bik, bkj -> ij", a, b),
        ]

    inputs = torch.randn(3, 7, 20), torch.randn(3, 20, 17), torch.randn(3, 1, 17)
    assert ours(harness.check(Lambda(products), *inputs), "BatchedProduct") == 5


def test_experts_whose_runs_change(harness: Harness, precision: str) -> None:
    grouped = torch.ops.transformers.grouped_mm_fallback
    model = Lambda(lambda w, x, ends: grouped(x, w.mT, ends), torch.randn(4, 72, 40))
    x = torch.randn(250, 40)
    runs = torch.tensor([[3, 3, 249, 250], [0, 0, 0, 250], [61, 125, 250, 250]], dtype=torch.int32)
    built = harness.check(model, x, runs[0], precision=precision)
    assert ours(built, "Experts") == 1
    for ends in runs[1:]:
        assert error(built(x, ends)[0], eager(model, x, ends)[0]) < 2e-3 and not built.moved


def test_wide_bf16_experts_in_int8(harness: Harness) -> None:
    weights, x = torch.randn(2, 136, 128).bfloat16(), torch.randn(9, 128).bfloat16()
    model = Lambda(lambda w, x, ends: torch._grouped_mm(x, w.mT, ends), weights)
    built = harness.check(model, x, torch.tensor([4, 9], dtype=torch.int32), precision="int8")
    assert ours(built, "Experts") == 1 and built.packings[0]["arithmetic"] == "int8"


def test_a_batch_of_weights_and_weights_that_are_picked(harness: Harness, precision: str) -> None:
    def products(w: Tensor, x: Tensor, picks: Tensor) -> list[Tensor]:
        return [x @ w, torch.bmm(x, w[picks]), torch.bmm(w[picks], x[:, 0, :, None])]

    model, x = Lambda(products, torch.randn(3, 40, 40)), torch.randn(3, 9, 40)
    built = harness.check(model, x, torch.tensor([2, -3, 2]), precision=precision)
    assert ours(built, "Experts") == 3
    with pytest.raises(IndexError):
        built(x, torch.tensor([0, 3, 0]))


def test_one_inexact_expert_moves_the_layer(harness: Harness) -> None:
    weights, x = torch.randn(3, 40, 40), torch.randn(3, 9, 40)
    weights -= weights.mean(1, keepdim=True)
    model = Lambda(lambda w, x: x @ w, weights)
    built = harness.check(model, x, precision="auto")
    x[0] += 1000
    assert error(built(x)[0], eager(model, x)[0]) < 1e-3
    assert built.moved == {"part0": "fp32"}


@pytest.mark.parametrize("transposed", [False, True])
def test_depthwise(harness: Harness, transposed: bool) -> None:
    pick, layers, inputs = random.Random(0).randint, [], []
    kinds = (nn.ConvTranspose1d, nn.ConvTranspose2d) if transposed else (nn.Conv1d, nn.Conv2d)
    for number, channels in enumerate([2, 7, 64, 65, 130, 300, 320, 33]):
        rank = number % 2 + 1
        spans = (1, 4), (1, 3), (0, 3), (1, 1 if transposed else 2)
        window, stride, padding, gap = ([pick(*span) for _ in range(rank)] for span in spans)
        more = {"output_padding": [pick(0, each - 1) for each in stride]} if transposed else {}
        more |= dict(dilation=gap, groups=channels, bias=number % 3 > 0)
        layers.append(kinds[rank - 1](channels, channels, window, stride, padding, **more))
        inputs.append(torch.randn(pick(1, 2), channels, *(pick(7, 12) for _ in range(rank))))
    assert ours(harness.check(side_by_side(layers), *inputs), "Depthwise") == len(layers)


@pytest.mark.usefixtures("other_width")
def test_a_separable_block_and_its_products_at_the_other_vector_width(harness: Harness) -> None:
    def block(layers: nn.Module, experts: Tensor, x: Tensor) -> Tensor:
        rows = layers(x).flatten(2).mT
        return (rows @ rows.mT) @ experts

    layers = nn.Sequential(nn.Conv2d(8, 21, 1), nn.Conv2d(21, 21, 3, padding=1, groups=21))
    model = Lambda(block, layers, torch.randn(2, 30, 19))
    built = harness.check(model, torch.randn(2, 8, 5, 6))
    assert built.steps == ["copy", "Gemm", "Depthwise", "BatchedProduct", "Experts"]


def test_a_rotation_by_a_complex128_table_is_pointwise(harness: Harness) -> None:
    def rotate(x: Tensor, angles: Tensor) -> list[Tensor]:
        table = torch.polar(torch.ones_like(angles), angles)
        pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
        return [torch.view_as_real(pairs * table).flatten(-2).type_as(x), table.imag]

    built = harness.check(Lambda(rotate), torch.randn(2, 3, 5, 16), torch.randn(5, 8).double())
    assert "Pointwise" in built.steps and "aten.view_as_complex.default" not in built.steps
