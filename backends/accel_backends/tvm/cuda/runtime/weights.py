"""Weights on a GPU: the user's own tensors where kernels can read those, and else copies."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from accel.protocol import Weight

from ...runtime.dtypes import torch_dtype
from ...runtime.layout import dense_strides
from ...runtime.library import OPERATORS
from ...runtime.plan import Buffer
from ...runtime.weights import Pack, Prepared
from .device import Device, Memory, Place

# Copying a smaller weight once is cheaper than asking where it is on every call.
MIN_BORROWED = 2**16


def is_verbatim(buffer: Buffer, weight: torch.Tensor) -> bool:
    """Whether the recipe gives just the bytes that `weight`, which may be a meta tensor, holds."""
    first, *rest = buffer.recipe
    if first.op != "weight" or weight.dtype != torch_dtype(buffer.dtype):
        return False
    view = base = torch.empty_strided(weight.shape, weight.stride(), device="meta")
    for step in rest:
        if step.op in ("reshape", "permute_dims"):
            view = OPERATORS[step.op](view, **step.attrs)
        elif step.op != "astype" or step.attrs["dtype"] not in (buffer.dtype, "float32"):
            return False
    return view.is_contiguous() and view.untyped_storage() is base.untyped_storage()


class OnDevice(Prepared):
    """A copy is made only once it is known to be needed, and is then remade in place."""

    memory: Memory | None

    def __init__(self, device: Device, buffer: Buffer) -> None:
        self._device, self._buffer, self.is_borrowed = device, buffer, False
        super().__init__(buffer)

    @property
    def _compute(self) -> torch.device:
        return self._device.compute

    def refresh(self, weights: Mapping[str, Weight], *args: object) -> None:
        if self.is_borrowed:  # An equal tensor may have taken its place.
            self._versions = None
        super().refresh(weights, *args)

    def _allocate(self, size: int) -> None:
        return None

    def _make(self, weights: Mapping[str, Weight], pack: Pack | None) -> None:
        borrowed = self._borrowed(weights)
        if borrowed or self.is_borrowed:
            self.memory, self.is_borrowed = borrowed, bool(borrowed)
        if not borrowed:
            super()._make(weights, pack)

    def _borrowed(self, weights: Mapping[str, Weight]) -> Memory | None:
        buffer = self._buffer
        if not self._packed or len(self._names) != 1 or buffer.size < MIN_BORROWED:
            return None
        weight = weights[self._names[0]]
        borrowed = self._device.borrow(weight)
        return borrowed if borrowed and is_verbatim(buffer, weight.read()) else None

    def _store(self, value: torch.Tensor) -> None:
        if self.memory is None:
            self.memory = self._device.allocate(self._buffer.bytes)
        place = Place(self.memory, 0, self._dtype, value.shape, dense_strides(value.shape))
        self._device.write(place, value)
