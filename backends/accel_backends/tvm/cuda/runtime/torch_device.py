"""A GPU that PyTorch uses too. We take its allocator, its current stream and its graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from accel.protocol import Weight

from ....shared.cuda_graphs import Recorder, address_of
from . import driver
from .device import ALIGNMENT, Call, Place, bytes_of


class Borrowed:
    """It keeps no view of the weight, which the user may replace with an equal one."""

    def __init__(self, weight: Weight) -> None:
        self.weight = weight

    def data_ptr(self) -> int:
        return address_of(self.weight.read())


class TorchDevice:
    shares_memory = True

    def __init__(self, ordinal: int) -> None:
        self.context = driver.context(ordinal)
        self.compute = torch.device("cuda", ordinal)
        self._recorder = Recorder(self.compute)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._recorder.turn(), self.context.current():
            yield

    def stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.compute)

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        dense = tensor.to(self.compute).contiguous()
        dense = dense.clone() if dense.data_ptr() % ALIGNMENT else dense
        return bytes_of(dense)

    def borrow(self, weight: Weight) -> Borrowed | None:
        tensor = weight.read()
        is_usable = tensor.device == self.compute and address_of(tensor) % ALIGNMENT == 0
        # With a LoRA folded in, each reading makes a new tensor.
        return Borrowed(weight) if is_usable and tensor.is_set_to(weight.read()) else None

    def read(self, place: Place) -> torch.Tensor:
        memory = place.memory
        data = bytes_of(memory.weight.read()) if isinstance(memory, Borrowed) else memory
        assert isinstance(data, torch.Tensor)
        return place.over(data[place.at :])

    def write(self, place: Place, value: torch.Tensor) -> None:
        self.read(place).copy_(value)

    def record(self, run: Call) -> Call:
        return self._recorder.record(run)
