"""The simulator must notice the faults that it is trusted to rule out."""

import numpy as np
import pytest
import torch
from accel_backends.tvm.cuda.kernels import gemm, split_sums
from torch import nn

from accel.errors import AccelError
from tests.backends.cuda.harness import gpu_compiler, randn_fp16
from tests.backends.cuda.simulator.memory import FaultError, GlobalMemory
from tests.backends.tvm.harness import Harness


@pytest.mark.parametrize(
    ("left_out", "fault"), [("barrier", "a race"), ("await_copies", "may not have arrived")]
)
def test_a_kernel_that_does_not_wait(gpu, tmp_path, monkeypatch, left_out, fault):
    monkeypatch.setattr(gemm, left_out, lambda *_: None)
    x = randn_fp16(5, 24)
    built = Harness(tmp_path).build(nn.Linear(24, 24, dtype=torch.half), x, compiler=gpu_compiler())
    with pytest.raises(AccelError, match="CUDA_ERROR_LAUNCH_FAILED"):
        built(x)
    assert fault in str(gpu.faults.pop())


def test_a_split_sum_that_is_not_published(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(split_sums, "ptx", lambda *_: None)
    layer, x = nn.Linear(600, 24, dtype=torch.half), randn_fp16(5, 600)
    with pytest.raises(AccelError, match="CUDA_ERROR_LAUNCH_FAILED"):
        Harness(tmp_path).build(layer, x, compiler=gpu_compiler())(x)
    assert "a ticket before a fence" in str(gpu.faults.pop())


@pytest.mark.parametrize(
    ("offset", "fault"), [(-16, "outside"), (64, "outside"), (8, "misaligned")]
)
def test_a_stray_load(offset, fault):
    data, memory = torch.zeros(64, dtype=torch.uint8), GlobalMemory()
    memory.add(data.data_ptr(), len(data))
    with pytest.raises(FaultError, match=fault):
        memory.load(np.array([data.data_ptr() + offset]), 4, 4)
