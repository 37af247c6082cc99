"""Graphs, weights and memory on the simulated GPU, and the driver's declarations."""

import ctypes
import gc
import re
from pathlib import Path

import pytest
import torch
from accel_backends.tvm.cuda import compiler
from accel_backends.tvm.cuda.runtime import driver
from torch import nn

from tests.backends.cuda.harness import check, gpu_compiler, in_fp32, randn_fp16
from tests.backends.cuda.simulator.devices import SharedDevice
from tests.backends.tvm.harness import TOLERANCE, Lambda, error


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
    assert (gpu.calls["cuMemcpyHtoD_v2"], gpu.calls["cuStreamBeginCapture_v2"]) == (2, 0)


def test_sizes_share_weights_and_an_arena_and_all_is_freed(planner, gpu):
    module, shared, small, large = layers(), gpu_compiler(), randn_fp16(5, 24), randn_fp16(70, 24)
    first, second = (planner.build(module, x, compiler=shared) for x in (small, large))
    second.weights = first.weights
    assert agrees(first, module, small) and agrees(second, module, large)
    assert agrees(first, module, small) and agrees(first, module, -small)
    assert len(gpu.allocations) == len(list(module.parameters())) + 1
    gc.disable()
    try:
        del first, second, shared
        assert not gpu.allocations
        assert not [each for each in gpu.objects.values() if isinstance(each, tuple | list | str)]
    finally:
        gc.enable()


@pytest.mark.parametrize("shared", [False, True])
def test_other_operators_run_in_pytorch_between_kernels(planner, gpu, monkeypatch, shared):
    def function(table, linear, tokens):
        hidden = linear(table(tokens))
        return linear(hidden[:, 1:].cumsum(1)), tokens[:, ::2] + 1, hidden[:, :0]

    if shared:
        monkeypatch.setattr(compiler, "open_device", lambda _: SharedDevice(gpu))
    module = Lambda(function, nn.Embedding(9, 24), nn.Linear(24, 24)).half()
    built = check(planner, module, torch.randint(9, (2, 5)), library_kernels=False)
    assert {"aten.embedding.default", "aten.cumsum.default", "Gemm"} <= set(built.steps)
    assert built.program.library_share == 0


def test_an_input_that_is_not_aligned_is_copied(planner, gpu, monkeypatch):
    monkeypatch.setattr(compiler, "open_device", lambda _: SharedDevice(gpu))
    check(planner, layers(), randn_fp16(121)[1:].view(5, 24), library_kernels=False)


def test_a_full_gpu_is_an_error_that_passes(planner, gpu):
    module, x = layers(), randn_fp16(5, 24)
    built = planner.build(module, x, compiler=gpu_compiler())
    gpu.free_bytes = 0
    with pytest.raises(driver.DriverError, match=r"cuMemAlloc.*CUDA_ERROR_OUT_OF_MEMORY"):
        built(x)
    gpu.free_bytes = 2**20
    assert agrees(built, module, x)


def test_the_declarations_are_those_of_cuda_h(nvcc):
    folders = Path(nvcc).resolve().parents[1], Path("/usr/local/cuda")
    paths = [path for folder in folders if (path := folder / "include" / "cuda.h").exists()]
    header = paths[0].read_text() if paths else pytest.skip("cuda.h is not beside nvcc")
    narrow = r"(unsigned )?int|CUdevice|CUdevice_attribute|CUresult|CUstreamCaptureMode"
    for name, declared in driver.SIGNATURES.items():
        base = name.removesuffix("_v2")
        renamed = re.search(rf"#define {base} +\S*{base}_v2\b", header)
        assert bool(renamed) == (name != base), name
        alias = re.search(rf"#define (\w+) +{name}\b", header)
        base = alias[1] if alias else base
        parameters = re.search(rf"CUresult CUDAAPI {base} ?\((.*?)\);", header, re.DOTALL)[1]
        kinds = [re.sub(r"\w+$", "", each.strip()).strip() for each in parameters.split(",")]
        sizes = [4 if re.fullmatch(narrow, kind) else 8 for kind in kinds]
        assert [ctypes.sizeof(kind) for kind in declared] == sizes, name
    for name, value in vars(driver).items():
        if name.isupper() and isinstance(value, int):
            assert int(re.search(rf"\bCU_{name} += (\w+)", header)[1], 0) == value
