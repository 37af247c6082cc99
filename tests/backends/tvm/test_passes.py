"""What each pass does to the plan."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from accel_backends.tvm.cpu.compiler import CpuCompiler
from accel_backends.tvm.graph.pipeline import FUSION_PASSES, GRAPH_PASSES
from accel_backends.tvm.runtime.dtypes import torch_dtype
from accel_backends.tvm.runtime.plan import Plan
from torch import Tensor, nn
from torch.nn import functional

from tests.backends.tvm.harness import (
    NO_TEMPLATES,
    BuildContext,
    Built,
    Harness,
    Lambda,
    compiler_for,
)
from tests.backends.tvm.models import Block, picture, spelled_out_attention


def on_pictures(function, *parts: nn.Module) -> Lambda:
    """Pictures come and go as (batch, y, x, channel), so that no copy hides a pass's effect."""

    def permuted(*args):
        return function(*args[:-1], args[-1].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    return Lambda(permuted, *parts)


def kernels(steps: list[str]) -> list[str]:
    """The steps before the result is put in eager's order of axes."""
    return steps[:-1] if steps[-1] == "copy" else steps


def test_neutral_operators_are_dropped(any_harness: Harness) -> None:
    module = Lambda(lambda x: functional.pad((x * 1 + 0) / 1.0 - 0, (0, 0)).tanh())
    assert any_harness.check(module, torch.randn(3, 5)).steps == ["aten.tanh.default"]


def test_what_depends_only_on_weights_is_folded(harness: Harness) -> None:
    module = Lambda(lambda w, x: x @ (w.tanh() @ w), torch.randn(19, 19))
    assert harness.check(module, torch.randn(7, 19)).steps == ["Gemm"]


def test_common_subexpressions_are_computed_once(any_harness: Harness) -> None:
    module = Lambda(lambda x: x.tanh() * x.tanh() + x.roll(1) * x.roll(2))
    steps = any_harness.check(module, torch.randn(3, 5)).steps
    assert (steps.count("aten.tanh.default"), steps.count("aten.roll.default")) == (1, 2)


@pytest.mark.parametrize(("biases", "products"), [((1, 1, 1), 1), ((0, 0, 0), 1), ((1, 0, 1), 2)])
def test_parallel_dense_layers_are_combined(
    harness: Harness, biases: tuple[int, ...], products: int
) -> None:
    layers = [nn.Linear(19, 5 + i, bias=bool(bias)) for i, bias in enumerate(biases)]
    module = Lambda(lambda q, k, v, x: [q(x), k(x), v(x)], *layers)
    assert harness.check(module, torch.randn(2, 7, 19)).steps.count("Gemm") == products


def test_channels_stay_last_between_layers(harness: Harness) -> None:
    steps = harness.check(Block(), picture()).steps
    assert "copy" not in steps[1:-1]


def test_a_residual_block_is_statistics_and_one_convolution(harness: Harness) -> None:
    module = on_pictures(
        lambda norm, conv, x: (x + conv(functional.silu(norm(x)))) / 2,
        nn.GroupNorm(4, 36),
        nn.Conv2d(36, 36, 3, padding=1),
    )
    steps = harness.check(module, torch.randn(2, 9, 7, 36)).steps
    assert kernels(steps) == ["ChannelMoments", "GroupAffine", "Winograd"]


def test_padding_is_fused_into_the_convolution(harness: Harness) -> None:
    module = on_pictures(
        lambda conv, x: conv(functional.pad(x.sigmoid(), (0, 1, 2, 1))), nn.Conv2d(5, 7, 3, 2)
    )
    assert kernels(harness.check(module, torch.randn(2, 9, 8, 5)).steps) == ["Gemm"]


def test_a_value_with_another_user_is_not_fused_away(harness: Harness) -> None:
    module = Lambda(lambda linear, x: [y := linear(x), y.sigmoid()], nn.Linear(19, 21))
    assert harness.check(module, torch.randn(2, 7, 19)).steps == ["Gemm", "Pointwise"]


def test_kernels_write_straight_into_a_concatenation(harness: Harness) -> None:
    layers = nn.Linear(19, 21), nn.Linear(19, 5)
    module = Lambda(lambda a, b, x, y: torch.cat([a(x), b(y)], -1), *layers)
    inputs = torch.randn(2, 7, 19), torch.randn(2, 7, 19)
    assert harness.check(module, *inputs).steps == ["Gemm", "Gemm"]


def test_a_new_size_needs_no_new_kernel(harness: Harness) -> None:
    module = Block()
    first = harness.check(module, picture(), precision="auto")
    second = harness.check(module, torch.randn(3, 3, 23, 14), precision="auto")
    assert second.context.made == []
    assert second.program.kernels == first.program.kernels


def test_the_ir_is_dumped_after_each_pass(harness: Harness, tmp_path: Path) -> None:
    harness.check(Block(), picture(), compiler=compiler_for("fp32", dump_ir=tmp_path))
    names = ["imported", *(name for name, _ in GRAPH_PASSES + FUSION_PASSES + CpuCompiler.passes)]
    (folder,) = tmp_path.iterdir()
    expected = {f"{number}_{name}.py" for number, name in enumerate(names)}
    assert {path.name for path in folder.iterdir()} == expected | {"plan.json"}
    assert 'data_layout="NHWC"' in next(folder.glob("*_nhwc.py")).read_text()


def assert_live_values_are_apart(plan: Plan) -> None:
    times: dict[int, list[int]] = {}
    for time, step in enumerate(plan.steps):
        for view in (*step.args, step.out):
            if plan.buffers[view.buffer].kind == "arena":
                times.setdefault(view.buffer, []).append(time)
    spans = {}
    for number in times:
        buffer = plan.buffers[number]
        spans[number] = buffer.at, buffer.at + buffer.size * torch_dtype(buffer.dtype).itemsize
        assert buffer.at % 64 == 0
        assert spans[number][1] <= plan.arena_bytes
    for a, b in itertools.combinations(times, 2):
        if times[a][0] <= times[b][-1] and times[b][0] <= times[a][-1]:
            assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]


def test_a_chain_reuses_its_memory(any_harness: Harness) -> None:
    x = torch.randn(64, 64)
    plan = any_harness.check(nn.Sequential(*(nn.Tanh() for _ in range(9))), x).program.plan
    assert plan.arena_bytes == 2 * x.nbytes


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(any_harness: Harness, seed: int) -> None:
    """Views, concatenations and layers in any order: right values, and no two in one place."""

    def graph(matrix: Tensor, filters: Tensor, x: Tensor) -> list[Tensor]:
        rng, values = random.Random(seed), [x]
        for _ in range(14):
            a = rng.choice(values[-3:])
            b = rng.choice([value for value in values if value.shape == a.shape])
            axis, columns = rng.randrange(4), rng.choice([5, 6])
            choices = [
                lambda a=a, b=b: a * b.sigmoid(),
                lambda a=a, b=b: a + b.mean(1, keepdim=True),
                lambda a=a, b=b, axis=axis: torch.cat([a, b], axis),
                lambda a=a: a.permute(rng.sample(range(4), 4)),
                lambda a=a: a.flatten(1, 2).unflatten(1, (a.shape[2], -1)),
                lambda a=a, axis=axis: a.chunk(2, axis)[-1],
                lambda a=a, n=columns: a @ matrix[: a.shape[3], :n],
                lambda a=a, n=columns: functional.conv2d(a, filters[:n, : a.shape[1]], padding=1),
                lambda a=a: functional.pad(a, (1, 0, 0, 1)),
            ]
            if max((result := rng.choice(choices)()).shape) <= 15:
                values.append(result)
        return [values[-1], *rng.sample(values, 2)]

    module = Lambda(graph, torch.randn(15, 6), torch.randn(6, 15, 3, 3) / 3)
    target = NO_TEMPLATES if seed % 4 == 0 else None
    built = any_harness.check(module, torch.randn(2, 3, 4, 5), target=target)
    assert_live_values_are_apart(built.program.plan)


def test_a_classifier_stays_channels_last(harness: Harness) -> None:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
    steps = harness.check(nn.Sequential(*layers), torch.randn(2, 3, 12, 12)).steps
    assert steps == ["copy", "Gemm", "aten.max_pool2d.default", "Gemm", "copy"]


def test_only_a_mask_that_can_never_hide_a_key_is_dropped(harness: Harness) -> None:
    def attend(bias: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
        masks = [(torch.arange(300) >= first)[None] for first in (0, 1)]
        return [functional.scaled_dot_product_attention(x, x, x, mask) for mask in (*masks, bias)]

    module = Lambda(attend, torch.zeros(1, 300))
    built = harness.check(module, torch.randn(1, 2, 300, 16), precision="auto")
    steps = (step for step in built.program.plan.steps if step.attrs.get("flops"))
    assert [len(step.args) for step in steps] == [2, 3, 3]  # The third is the mask.


def test_a_constant_mask_may_be_drawn_as_a_picture(harness: Harness) -> None:
    def attend(x: torch.Tensor) -> list[torch.Tensor]:
        band = functional.conv2d(torch.eye(16)[None, None], torch.ones(1, 1, 3, 3), padding=1)
        blocks = functional.interpolate(torch.eye(8)[None, None], scale_factor=2)
        masks = band > 0, blocks, functional.group_norm(blocks, 1)
        return [functional.scaled_dot_product_attention(x, x, x, mask) for mask in masks]

    harness.check(Lambda(attend), torch.randn(1, 2, 16, 8))


@pytest.mark.parametrize("shape", [(2, 3, 9, 16), (6, 9, 16)])
def test_attention_that_is_spelled_out_gets_the_kernel(harness: Harness, shape: tuple) -> None:
    mask = torch.randn(9, 9)
    mask[0] = torch.finfo(torch.float32).min  # A row that is all padding.
    built = harness.check(Lambda(spelled_out_attention), *torch.randn(3, *shape), mask)
    assert built.steps.count("Attention") == 1 and built.program.library_share == 0


def test_an_export_is_planned_as_its_model_is(harness: Harness, tmp_path: Path) -> None:
    def function(block: nn.Module, norm: nn.Module, clip: nn.Module, x: Tensor) -> Tensor:
        y = clip(functional.normalize(norm(block(x))).unflatten(2, (2, -1))).flatten(2)
        return y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 0.1)

    clip = nn.Sequential(nn.Conv3d(70, 8, 3, padding=1), nn.ConvTranspose3d(8, 8, 3, 2))
    module, x = Lambda(function, Block(), nn.BatchNorm2d(70), clip), picture()
    compiler, file = compiler_for(), tmp_path / "model.relax.json"
    direct = harness.check(module, x, precision="auto", compiler=compiler)
    compiler.export(direct.context, file)
    context = BuildContext(None, harness.store)
    context.exported = file
    compiler.build(context, tmp_path)
    built = Built(compiler.load(context, tmp_path), direct.weights, context, tmp_path)
    assert built.program.kernels == direct.program.kernels
    assert built.program.plan.movable == direct.program.plan.movable
    assert torch.equal(built(x)[0], direct(x)[0])
