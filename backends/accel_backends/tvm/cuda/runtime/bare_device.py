"""A GPU that PyTorch cannot see. Its operators run on the CPU, on copies."""

from __future__ import annotations

import math
import weakref
from contextlib import AbstractContextManager

import torch

from accel.protocol import Weight

from . import driver
from .device import Call, Place


class _Allocation:
    def __init__(self, context: driver.Context, size: int) -> None:
        self._address = int(driver.call("cuMemAlloc", max(size, 1)))
        weakref.finalize(self, context.release, "cuMemFree", self._address)

    def data_ptr(self) -> int:
        return self._address


class _Graph:
    def __init__(self, context: driver.Context, graph: object) -> None:
        self._handle = driver.call("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, context.release, "cuGraphExecDestroy", self._handle)

    def __call__(self) -> None:
        driver.call("cuGraphLaunch", self._handle, 0)


class BareDevice:
    """Everything runs on the default stream, with which plain copies keep order."""

    compute = torch.device("cpu")
    shares_memory = False

    def __init__(self, ordinal: int) -> None:
        self.context = driver.context(ordinal)
        self._stream = 0

    def active(self) -> AbstractContextManager[None]:
        return self.context.current()

    def stream(self) -> int:
        return self._stream

    def synchronize(self) -> None:
        driver.call("cuStreamSynchronize", 0)

    def allocate(self, size: int) -> _Allocation:
        return _Allocation(self.context, size)

    def adopt(self, tensor: torch.Tensor) -> _Allocation:
        tensor, memory = tensor.cpu().contiguous(), self.allocate(tensor.nbytes)
        self._upload(memory.data_ptr(), tensor)
        return memory

    def borrow(self, weight: Weight) -> None:
        return None

    def read(self, place: Place) -> torch.Tensor:
        return place.over(self._download(place))

    def write(self, place: Place, value: torch.Tensor) -> None:
        has_gaps = place.bytes > math.prod(place.shape) * place.dtype.itemsize
        data = self._download(place) if has_gaps else self._staging(place)
        place.over(data).copy_(value)
        self._upload(place.address, data)

    def record(self, run: Call) -> Call:
        # The default stream cannot be captured.
        non_blocking = driver.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING
        self._stream = int(driver.call("cuStreamCreate", int(non_blocking)))
        try:
            return self._capture(run)
        finally:
            stream, self._stream = self._stream, 0
            self.context.release("cuStreamDestroy", stream)

    def _capture(self, run: Call) -> Call:
        # Relaxed, because the garbage collector may free memory at any moment.
        mode = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.call("cuStreamBeginCapture", self._stream, mode)
        try:
            run()
        finally:
            graph = driver.call("cuStreamEndCapture", self._stream)
        try:
            return _Graph(self.context, graph)
        finally:
            driver.call("cuGraphDestroy", graph)

    def _staging(self, place: Place) -> torch.Tensor:
        return torch.empty(place.bytes, dtype=torch.uint8, device="cpu")

    def _download(self, place: Place) -> torch.Tensor:
        data = self._staging(place)
        if place.bytes:
            driver.call("cuMemcpyDtoH", data.data_ptr(), place.address, place.bytes)
        return data

    def _upload(self, address: int, dense: torch.Tensor) -> None:
        if dense.nbytes:
            driver.call("cuMemcpyHtoD", address, dense.data_ptr(), dense.nbytes)
