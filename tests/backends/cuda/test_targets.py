"""Which GPU a target means, and what is said when something is missing."""

import pytest
import torch
from accel_backends.tvm import TvmBackend
from accel_backends.tvm.cuda import codegen

from accel.errors import AccelError
from accel.protocol import Settings
from tests.backends.cuda.harness import RTX_3070, gpu_compiler
from tests.backends.tvm.harness import Harness, compiler_for


def on_gpu(target=None, index=0):
    return TvmBackend().compiler(Settings(target, torch.device("cuda", index), "auto", {}))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (RTX_3070, "sm_86"),
        ("nvidia/nvidia-h100", "sm_90"),
        ("cuda", "sm_80"),
        ("cuda -arch=sm_120", "sm_120"),
        ({"kind": "cuda", "arch": "sm_89"}, "sm_89"),
    ],
)
def test_a_target_names_a_generation(target, name):
    assert compiler_for(target=target).key["gpu"] == name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "nvidia/nvidia-t4"}, r"8.0 or later.*has 7.5. Choose another backend"),
        ({"target": "cuda -arch=ampere"}, "Unknown architecture 'ampere'.*-arch=sm_86"),
        ({"target": "cuda -colour=red"}, "rejects target.*colour"),
        ({"target": "vulkan"}, "only for CPUs and NVIDIA GPUs"),
        ({"target": "rocm"}, "cannot build for ROCm. Missing: .*templates and launcher for AMD"),
        ({"target": "cuda", "cuda_graphs": "no"}, '"cuda_graphs" takes True or False'),
        ({"target": "cuda", "precision": "int8"}, "int8 kernels only for CPUs. Use precision"),
        ({"target": "cuda", "colour": 1}, "knows: dump_ir, cuda_graphs, library_kernels"),
    ],
)
def test_bad_settings_name_the_cause(settings, message):
    with pytest.raises(AccelError, match=message):
        compiler_for(**settings)


def test_without_a_driver(no_gpu):
    assert "capability 8.6 or later (NVIDIA's driver" in gpu_compiler().missing_hardware


def test_an_older_gpu_or_an_absent_one(plug_in):
    plug_in(80)
    assert gpu_compiler().missing_hardware.endswith("8.6 or later (this one has 8.0)")
    assert "CUDA_ERROR_INVALID_DEVICE" in on_gpu("cuda", index=1).missing_hardware


def test_the_key_does_not_depend_on_the_machine_or_on_how_builds_are_run(plug_in):
    ahead = gpu_compiler().key
    plug_in(86)
    assert on_gpu().key == gpu_compiler(cuda_graphs=False).key == ahead
    plug_in(90)
    assert (on_gpu(RTX_3070).key, on_gpu(RTX_3070).missing_hardware) == (ahead, None)


def test_without_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert codegen.find_nvcc() is None
    assert TvmBackend().rank(torch.device("cuda")) is None
    with pytest.raises(AccelError, match=r"needs nvcc.*copy the work folder"):
        Harness(tmp_path).build(torch.nn.ReLU(), torch.randn(3), compiler=gpu_compiler())


def test_a_generation_that_nvcc_does_not_know(nvcc, tmp_path):
    compiler = compiler_for(target="cuda -arch=sm_99")
    with pytest.raises(AccelError, match=r"(?s)nvcc failed.*lists sm_99"):
        Harness(tmp_path).build(torch.nn.ReLU(), torch.randn(3), compiler=compiler)
