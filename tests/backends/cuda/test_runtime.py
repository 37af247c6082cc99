"""Graphs, weights and memory on the simulated GPU."""

import copy
import gc

import pytest
import torch
from accel_backends.tvm.cuda import nvrtc
from accel_backends.tvm.cuda.runtime import driver, races
from accel_backends.tvm.cuda.runtime.weights import is_verbatim
from accel_backends.tvm.graph.passes import work_done_once
from torch import nn

import accel
from accel.errors import AccelError
from tests.backends.cuda.harness import RTX_3070, check, gpu_compiler, in_fp32, plan_of, randn_fp16
from tests.backends.tvm.harness import TOLERANCE, Lambda, StoredWeight, error


def layers() -> nn.Module:
    return nn.Sequential(*(nn.Linear(24, 24) for _ in range(4))).half()


def agrees(built, module, x) -> bool:
    return error(built(x)[0], in_fp32(module, x)[0]) <= TOLERANCE["auto"]


@pytest.mark.parametrize(("graphs", "calls"), [(True, (2, 1)), (False, (4, 0))])
def test_later_calls_launch_a_graph_and_return_new_tensors(planner, gpu, graphs, calls):
    module, x = layers(), randn_fp16(5, 24)
    built = check(planner, module, x, cuda_graphs=graphs)
    first = built(x)[0]
    kept = first.clone()
    gpu.calls.clear()
    assert agrees(built, module, randn_fp16(24, 5).T)
    assert (gpu.calls["cuLaunchKernel"], gpu.calls["cuGraphLaunch"]) == calls
    assert torch.equal(first, kept)


def test_changed_weights_reach_a_recorded_graph(planner, gpu):
    module, x = layers(), randn_fp16(5, 24)
    built = check(planner, module, x)
    module[1].weight.data *= -2
    built.weights["1.weight"].version += 1
    built.weights = dict(built.weights)
    gpu.calls.clear()
    assert agrees(built, module, x)
    assert (gpu.calls["cuMemcpyHtoD"], gpu.calls["cuStreamBeginCapture"]) == (2, 0)


def test_sizes_share_weights_and_an_arena_and_all_is_freed(planner, gpu):
    module, shared, small, large = layers(), gpu_compiler(), randn_fp16(5, 24), randn_fp16(70, 24)
    first, second = (planner.build(module, x, compiler=shared) for x in (small, large))
    second.weights = first.weights
    assert agrees(first, module, small) and agrees(second, module, large)
    assert agrees(first, module, small) and agrees(first, module, -small)
    assert len(gpu.allocations) == len(list(module.parameters())) + 2
    gc.disable()
    try:
        del first, second, shared
        assert not gpu.allocations
        assert not [each for each in gpu.objects.values() if isinstance(each, tuple | list | str)]
    finally:
        gc.enable()


@pytest.mark.parametrize("shared", [False, True])
def test_other_operators_run_in_pytorch_between_kernels(planner, gpu, share_memory, shared):
    def function(table, linear, tokens):
        hidden = linear(table(tokens))
        return linear(hidden[:, 1:].cumsum(1)), tokens[:, ::2] + 1, hidden[:, :0]

    if shared:
        share_memory()
    module = Lambda(function, nn.Embedding(9, 24), nn.Linear(24, 24)).half()
    built = check(planner, module, torch.randint(9, (2, 5)), library_kernels=False)
    assert {"aten.embedding.default", "aten.cumsum.default", "Gemm"} <= set(built.steps)
    assert built.program.library_share == 0


def test_an_input_that_is_not_aligned_is_copied(planner, gpu, share_memory):
    share_memory()
    check(planner, layers(), randn_fp16(121)[1:].view(5, 24), library_kernels=False)


def test_a_full_gpu_is_an_error_that_passes(planner, gpu):
    module, x = layers(), randn_fp16(5, 24)
    built = planner.build(module, x, compiler=gpu_compiler())
    gpu.free_bytes = 0
    with pytest.raises(driver.DriverError, match=r"cuMemAlloc.*CUDA_ERROR_OUT_OF_MEMORY"):
        built(x)
    gpu.free_bytes = 2**20
    assert agrees(built, module, x)


def test_what_depends_on_an_unchanged_input_is_not_done_again(planner, gpu, monkeypatch):
    def launches(x, prompt):
        gpu.calls.clear()
        assert error(built(x, prompt)[0], in_fp32(module, x, prompt)[0]) <= TOLERANCE["auto"]
        return gpu.calls["cuLaunchKernel"]

    monkeypatch.setattr(work_done_once, "LEAST_GAIN", 0)
    module = Lambda(lambda f, x, prompt: x * f(prompt).sum(0), nn.Linear(24, 24)).half()
    x, prompt = randn_fp16(5, 24), randn_fp16(3, 24)
    built = check(planner, module, x, prompt)
    fewest = launches(-x, prompt.clone())
    prompt.numpy()[0] += 1
    assert launches(x, prompt) > fewest == launches(x, prompt)
    module.part0.weight.data *= -1
    built.weights["part0.weight"].version += 1
    built.weights = dict(built.weights)
    assert launches(x, prompt) > fewest


@torch.no_grad()
def test_one_trace_serves_every_size(gpu, tmp_path):
    plain = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU()).half()
    model = accel.compile(copy.deepcopy(plain), "tvm", RTX_3070, work_dir=tmp_path, strict=True)
    for size in ((8, 8), (12, 10), (9, 14), (7, 11), (13, 6), (5, 5), (6, 9), (10, 7)):
        x = randn_fp16(2, 8, *size)
        assert error(model(x), in_fp32(plain, x)[0]) <= TOLERANCE["auto"]
    assert accel.report(model)["model"].builds <= 4 and gpu.calls["cuLaunchKernel"]


def test_large_weights_are_read_where_they_lie(planner, gpu, share_memory):
    share_memory()
    module, x = nn.Linear(264, 256).half(), randn_fp16(3, 264)
    built = check(planner, module, x, library_kernels=False)

    def borrowed():
        return [each.is_borrowed for each in built.program._prepared.values()]

    assert borrowed() == [True, False]
    # An equal tensor takes its place, and the old one is overwritten.
    old, module.weight.data = module.weight.data, module.weight.data.clone()
    built.weights = built.weights | {"weight": StoredWeight(module.weight)}
    old.zero_()
    assert agrees(built, module, x) and borrowed() == [True, False]
    # As with a LoRA, which widens it, and then as without.
    for version, dtype in enumerate((torch.float32, torch.float16), 1):
        module.weight.data = -module.weight.data
        built.weights = built.weights | {"weight": StoredWeight(module.weight.to(dtype), version)}
        assert agrees(built, module, x) and borrowed() == [dtype == torch.float16, False]


def test_only_a_weights_own_bytes_are_borrowed():
    def verdicts(layer, x):
        plan, _ = plan_of(layer.half(), x)
        return [is_verbatim(buffer, layer.weight) for buffer in plan.buffers if buffer.recipe]

    x, last = randn_fp16(1, 8, 4, 4), torch.channels_last
    assert verdicts(nn.Conv2d(8, 8, 1, bias=False), x) == [True]
    assert verdicts(nn.Conv2d(8, 8, 3, bias=False), x) == [False]
    assert verdicts(nn.Conv2d(8, 8, 3, bias=False).to(memory_format=last), x) == [True]
    assert verdicts(nn.Linear(4, 8, bias=False), x) == [False]  # Its rows are padded.


def test_the_winners_of_races_are_stored(planner, gpu, share_memory, monkeypatch):
    share_memory()
    module, x = layers(), randn_fp16(5, 24)
    first = check(planner, module, x)
    monkeypatch.setattr(races, "seconds", lambda *_: pytest.fail("it raced again"))
    state = torch.get_rng_state()
    second = check(planner, module, x)
    assert second.program.library_share == first.program.library_share == 1
    assert torch.equal(first(x)[0], second(x)[0]) and torch.equal(state, torch.get_rng_state())


def test_a_driver_that_is_too_old(planner, plug_in):
    built_by = int(nvrtc.version().partition(".")[0])
    plug_in().version = 1000 * (built_by - 1) + 40
    with pytest.raises(
        AccelError, match=rf"supports CUDA {built_by - 1}\.4.*need {built_by}.*Update"
    ):
        check(planner, layers(), randn_fp16(5, 24))


def test_a_later_generation_runs_the_ptx(planner, plug_in):
    plug_in(90)
    check(planner, layers(), randn_fp16(5, 24))
