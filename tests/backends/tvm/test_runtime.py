"""A loaded build: its inputs, its results, its weights and its threads."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from accel_backends.tvm.runtime import memory
from torch import nn

from accel.errors import UnsupportedError
from tests.backends.tvm.harness import Harness, Lambda, compiler_for, eager, error
from tests.backends.tvm.models import Block, picture


def misaligned(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def test_inputs_of_any_alignment_and_strides(harness: Harness, precision: str) -> None:
    module = Lambda(
        lambda linear, norm, x: [linear(x), norm(x)], nn.Linear(32, 48), nn.LayerNorm(32)
    )
    x = torch.randn(1, 9, 32).repeat(2, 1, 1)
    built = harness.check(module, x, precision=precision)
    variants = [
        misaligned(x),
        x.mT.contiguous().mT,
        x.repeat_interleave(2, -1)[..., ::2],
        x[:1].expand(2, -1, -1),
        x.clone().requires_grad_(),
    ]
    with torch.inference_mode():
        variants.append(x.clone())
    for variant in variants:
        assert all(map(torch.equal, built(variant), built(x)))
        assert torch.equal(variant, x)


def test_misaligned_and_strided_weights(harness: Harness, precision: str) -> None:
    module = Block()
    for i, weight in enumerate(module.parameters()):
        flipped = weight.data.transpose(0, -1).contiguous().transpose(0, -1)
        weight.data = flipped if i % 4 else misaligned(weight.data)
    before = [weight.clone() for weight in module.parameters()]
    harness.check(module, picture(), precision=precision)
    assert all(map(torch.equal, module.parameters(), before))


def test_results_belong_to_the_caller(any_harness: Harness) -> None:
    module = Lambda(lambda w, x: [x, w, y := x * w, y], torch.randn(3, 5))
    x = torch.randn(3, 5)
    built, expected = any_harness.build(module, x), [y.clone() for y in eager(module, x)]
    first = built(x)
    for result in built(x * 2) + built(x):
        result.zero_()
    assert all(map(torch.equal, first, expected))
    assert all(map(torch.equal, built(x), expected))


def test_results_have_the_strides_of_eager(harness: Harness) -> None:
    module, x = nn.Conv2d(5, 7, 3), torch.randn(2, 5, 9, 8)
    for given in (x, x.contiguous(memory_format=torch.channels_last)):
        assert harness.build(module, given)(given)[0].stride() == eager(module, given)[0].stride()


def test_only_changed_weights_are_packed_again(harness: Harness) -> None:
    module, x = Block(), picture()
    built = harness.check(module, x)
    reads = {name: weight.reads for name, weight in built.weights.items()}
    module.conv.weight.data.normal_()
    built.weights["conv.weight"].version += 1
    built.weights = dict(built.weights)
    assert error(built(x)[0], eager(module, x)[0]) < 1e-5
    assert [name for name, w in built.weights.items() if w.reads > reads[name]] == ["conv.weight"]


def test_sizes_share_packed_weights(harness: Harness) -> None:
    module, compiler, x = Block(), compiler_for("fp32"), torch.randn(1, 3, 8, 11)
    first = harness.check(module, picture(), compiler=compiler)
    second = harness.build(module, x, compiler=compiler)
    assert error(second(x)[0], eager(module, x)[0]) < 1e-5
    assert (first.weights["conv.weight"].reads, second.weights["conv.weight"].reads) == (1, 0)


def test_only_the_last_size_keeps_its_arena(
    harness: Harness, monkeypatch: pytest.MonkeyPatch
) -> None:
    module, compiler = Block(), compiler_for("fp32")
    inputs = [torch.randn(1, 3, 8, width) for width in (11, 22, 44)]
    builds = [harness.build(module, x, compiler=compiler) for x in inputs]
    monkeypatch.setattr(memory, "SMALL_BYTES", 0)
    for size, keeping in ((0, [0]), (1, [1]), (1, [1]), (2, [2]), (0, [0])):
        assert error(builds[size](inputs[size])[0], eager(module, inputs[size])[0]) < 1e-5
        arenas = (each.program._places.arena.bytes for each in builds)
        assert [number for number, arena in enumerate(arenas) if arena.any()] == keeping


def test_a_large_arena_is_lent_to_the_system_between_calls(monkeypatch) -> None:
    def lent_bytes() -> int:
        fields = Path("/proc/self/smaps_rollup").read_text().split()
        return int(fields[fields.index("LazyFree:") + 1]) * 1024

    monkeypatch.setattr(memory, "MOST_KEPT_BYTES", 0)
    arenas, arena, scratch = memory.ArenaCache(), memory.Memory(2**25), memory.Memory(0)
    arena.bytes.fill_(1)
    before = lent_bytes()
    arenas.after_call(arena, scratch)
    assert lent_bytes() - before > arena.size / 2


def test_many_small_sizes_keep_a_bounded_amount_of_memory(monkeypatch) -> None:
    monkeypatch.setattr(memory, "MOST_KEPT_BYTES", 3 * 8192)
    arenas = memory.ArenaCache()
    pairs = [(memory.Memory(4096), memory.Memory(4096)) for _ in range(9)]
    for arena, scratch in pairs * 2:
        arenas.before_call(arena, scratch)
        arena.bytes.fill_(1)
        arenas.after_call(arena, scratch)
    assert [number for number, (arena, _) in enumerate(pairs) if arena.bytes.any()] == [5, 6, 7, 8]


def test_calls_from_several_threads(harness: Harness) -> None:
    inputs = [picture() for _ in range(8)]
    built = harness.build(Block(), inputs[0])
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(built, inputs))
    assert all(torch.equal(y, built(x)[0]) for x, (y,) in zip(inputs, results, strict=True))


@pytest.mark.parametrize("threads", [2, 7, 40])
def test_threads_that_help_each_other_leave_no_task_out(harness: Harness, threads: int) -> None:
    """With more threads than cores, some start late, and their neighbours take their tasks."""

    def forward(conv, dense, x):
        y = dense(conv(x).flatten(2).mT)[:, None]
        return nn.functional.scaled_dot_product_attention(y, y[:, :, :50], y[:, :, :50])

    module = Lambda(forward, nn.Conv2d(19, 150, 3, padding=1), nn.Linear(150, 70))
    inputs, before = [torch.randn(3, 19, 61, 47) for _ in range(2)], torch.get_num_threads()
    built = harness.build(module, inputs[0], precision="auto")
    try:
        torch.set_num_threads(1)
        expected = [built(x)[0] for x in inputs]
        torch.set_num_threads(threads)
        for turn in range(10):
            assert torch.equal(built(inputs[turn % 2])[0], expected[turn % 2])
    finally:
        torch.set_num_threads(before)
    assert error(expected[0], eager(module, inputs[0])[0]) < 2e-3


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_kernels_run_on_pytorchs_own_threads(harness: Harness, threads: int) -> None:
    x, before = torch.randn(2000, 512), torch.get_num_threads()
    built = harness.build(nn.Linear(512, 2048), x)
    (expected,) = built(x)
    torch.set_num_threads(threads)
    try:
        expected.sum()
        running = set(os.listdir("/proc/self/task"))
        assert torch.equal(built(x)[0], expected)
        assert set(os.listdir("/proc/self/task")) <= running
    finally:
        torch.set_num_threads(before)


def test_autocast_does_not_reach_the_library_calls(any_harness: Harness) -> None:
    x = torch.randn(2, 5, 5)
    built = any_harness.build(Lambda(lambda x: x @ x), x)
    with torch.autocast("cpu"):
        (actual,) = built(x)
    assert torch.equal(actual, x @ x)


def test_an_input_that_is_not_in_memory_is_refused(harness: Harness) -> None:
    x = torch.randn(9, 5)
    built = harness.build(nn.Linear(5, 5), x)
    for wrong in (x.to("meta"), x[1:], x.half()):
        with pytest.raises(UnsupportedError, match="or of another size"):
            built(wrong)
