"""Which GPU a target means, and what is said when something is missing."""

import pytest
import torch
from accel_backends.tvm import TvmBackend
from accel_backends.tvm.cuda import nvrtc

from accel.errors import AccelError
from accel.protocol import Settings
from tests.backends.cuda.harness import RTX_3070, gpu_compiler
from tests.backends.tvm.harness import Harness, compiler_for


def on_gpu(target=None, index=0):
    return TvmBackend().compiler(Settings(target, torch.device("cuda", index), "auto", {}))


@pytest.mark.parametrize(
    ("target", "name", "multiprocessors"),
    [
        (RTX_3070, "sm_86", 46),
        ("nvidia/geforce-rtx-3090", "sm_86", 82),
        ("nvidia/nvidia-t4", "sm_75", 40),
        ("nvidia/nvidia-h100", "sm_90", 132),
        ("cuda", "sm_80", 108),
        ("cuda -arch=sm_120 -multiprocessors=170", "sm_120", 170),
        ({"kind": "cuda", "arch": "sm_89"}, "sm_89", 58),
    ],
)
def test_a_target_names_a_generation_and_a_size(target, name, multiprocessors):
    key = compiler_for(target=target).key
    assert (key["gpu"], key["multiprocessors"]) == (name, multiprocessors)
    assert key["nvrtc"] == nvrtc.version()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "nvidia/nvidia-v100"}, r"7.5 or later.*has 7.0. Choose another backend"),
        ({"target": "cuda -multiprocessors=many"}, "whole number of multiprocessors"),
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


def test_without_a_gpu(no_gpu):
    assert (
        "8.6 or later (cuInit failed with CUDA_ERROR_NO_DEVICE" in gpu_compiler().missing_hardware
    )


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


def test_without_nvrtc(tmp_path, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library", lambda: None)
    assert TvmBackend().rank(torch.device("cuda")) is None
    with pytest.raises(AccelError, match=r'needs NVRTC.*the "cuda" extra'):
        Harness(tmp_path).build(torch.nn.ReLU(), torch.randn(3), compiler=gpu_compiler())


def test_a_generation_that_nvrtc_does_not_know(can_build, tmp_path):
    compiler = compiler_for(target="cuda -arch=sm_99")
    with pytest.raises(AccelError, match=r"cannot build for sm_99. Upgrade"):
        Harness(tmp_path).build(torch.nn.ReLU(), torch.randn(3), compiler=compiler)
