"""A PyTorch with CUDA cannot be had here, so the CPU's tensors stand for its own."""

import weakref

import torch
from accel_backends.tvm.cuda.runtime.bare_device import BareDevice
from accel_backends.tvm.cuda.runtime.torch_device import TorchDevice

from .driver import Driver
from .memory import UNWRITTEN


class SharedDevice(TorchDevice):
    """`TorchDevice` without its streams and graphs, which come from `torch.cuda`."""

    def __init__(self, gpu: Driver) -> None:
        super().__init__(0)
        self.compute, self._gpu = torch.device("cpu"), gpu
        bare = BareDevice(0)
        self.active, self.stream, self.synchronize = bare.active, bare.stream, bare.synchronize

    def _visible(self, data: torch.Tensor) -> torch.Tensor:
        self._gpu.memory.add(data.data_ptr(), len(data))
        weakref.finalize(data, self._gpu.memory.remove, data.data_ptr())
        return data

    def allocate(self, size: int) -> torch.Tensor:
        return self._visible(super().allocate(size).fill_(UNWRITTEN))

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._visible(super().adopt(tensor))

    def borrow(self, weight):
        if borrowed := super().borrow(weight):
            self._gpu.memory.add(borrowed.data_ptr(), weight.read().nbytes)
            weakref.finalize(borrowed, self._gpu.memory.remove, borrowed.data_ptr())
        return borrowed

    def record(self, run):
        return run
