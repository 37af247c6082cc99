"""What a program asks of a GPU: memory, a stream, graphs, and a way to PyTorch's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch

from accel.protocol import Weight

from . import driver

Call = Callable[[], object]
# What the kernels' widest loads need.
ALIGNMENT = 16
# Scratch memory starts with this many words, which are zero between launches.
COUNTERS = 1024


def bytes_of(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class Memory(Protocol):
    """Bytes on the GPU, which are freed with this object."""

    def data_ptr(self) -> int: ...


@dataclass(frozen=True)
class Place:
    """A strided tensor that starts `at` bytes into some memory."""

    memory: Memory
    at: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]

    @property
    def address(self) -> int:
        return self.memory.data_ptr() + self.at

    @property
    def bytes(self) -> int:
        """From its first element to its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def over(self, data: torch.Tensor) -> torch.Tensor:
        """See the bytes from `address` on as this tensor."""
        if not self.bytes:
            return data.new_empty(tuple(self.shape), dtype=self.dtype)
        return data[: self.bytes].view(self.dtype).as_strided(self.shape, self.strides)


class Device(Protocol):
    """Every other call must be made within `active`."""

    context: driver.Context
    # Where PyTorch's operators run.
    compute: torch.device
    # Whether `read` gives a view, so that those operators work in place and can be recorded.
    shares_memory: bool

    def active(self) -> AbstractContextManager[None]: ...

    def stream(self) -> int: ...

    def synchronize(self) -> None: ...

    def allocate(self, size: int) -> Memory: ...

    def adopt(self, tensor: torch.Tensor) -> Memory:
        """A tensor's values, dense and aligned. They are copied only if they must be."""

    def borrow(self, weight: Weight) -> Memory | None:
        """The user's own tensor, wherever it is at each call, if kernels can read it there."""

    def read(self, place: Place) -> torch.Tensor: ...

    def write(self, place: Place, value: torch.Tensor) -> None: ...

    def record(self, run: Call) -> Call:
        """Make a graph of what a call launches. The call must have run before."""
