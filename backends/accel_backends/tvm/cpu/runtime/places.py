"""Where a plan's values are: in the arena, among the prepared weights, or with the caller."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from accel.errors import UnsupportedError
from accel.support.memory import HUGE_PAGE, on_huge_pages

from ...runtime.dtypes import torch_dtype
from ...runtime.memory import Memory
from ...runtime.plan import Plan, View
from ...runtime.weights import Prepared


class Places:
    """`per_call` has the inputs, outputs and kept values of a call, by their buffers' numbers."""

    def __init__(self, plan: Plan, prepared: Mapping[int, Prepared], arena: Memory) -> None:
        self.arena = arena
        self.per_call: dict[int, torch.Tensor] = {}
        self._buffers, self._prepared = plan.buffers, prepared
        self._inputs = {n: b for n, b in enumerate(plan.buffers) if b.kind == "input"}
        self._outputs = {view.buffer: _maker(plan, view) for view in plan.outputs}
        self._views: dict[int, torch.Tensor] = {}

    def begin_call(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Begin a call, and return its outputs, which are yet to be filled."""
        for number, buffer in self._inputs.items():
            tensor = self.per_call[number] = inputs[buffer.at].resolve_neg().contiguous()
            if not tensor.is_cpu or tensor.nbytes != buffer.bytes:  # Kernels trust its address.
                raise UnsupportedError(f"an input is on {tensor.device}, or of another size")
        for number, make in self._outputs.items():
            self.per_call[number] = make()
        return [self.per_call[number] for number in self._outputs]

    def is_per_call(self, view: View) -> bool:
        return self._buffers[view.buffer].kind in ("input", "output", "kept")

    def address(self, view: View) -> int:
        """0 for a value that each call may have in another place."""
        if self.is_per_call(view):
            return 0
        buffer = self._buffers[view.buffer]
        memory = self._prepared[view.buffer].tensor if buffer.recipe else self.arena.bytes
        return memory.data_ptr() + buffer.at + 4 * view.offset

    def tensor(self, view: View) -> torch.Tensor:
        if (known := self._views.get(id(view))) is not None:
            return known
        flat, kind = self._flat(view.buffer), self._buffers[view.buffer].kind
        if kind == "fixed":
            return flat
        tensor = flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset)
        if kind == "arena":
            self._views[id(view)] = tensor
        return tensor

    def _flat(self, number: int) -> torch.Tensor:
        buffer = self._buffers[number]
        if buffer.kind == "arena":
            return self.arena.bytes[buffer.at :][: buffer.bytes].view(torch_dtype(buffer.dtype))
        return self._prepared[number].tensor if buffer.recipe else self.per_call[number]


def _maker(plan: Plan, view: View) -> Callable[[], torch.Tensor]:
    """Each output has a buffer of its own, which it fills."""
    dtype, cpu = torch_dtype(plan.buffers[view.buffer].dtype), torch.device("cpu")
    make = functools.partial(torch.empty_strided, view.shape, view.strides, dtype=dtype, device=cpu)
    is_large = plan.buffers[view.buffer].bytes >= 2 * HUGE_PAGE
    return (lambda: on_huge_pages(make())) if is_large else make
