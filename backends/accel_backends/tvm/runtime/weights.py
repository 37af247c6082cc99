"""Values made from weights. A component's builds share them, and remake only what changed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence

import torch

from accel.protocol import Weight

from .dtypes import torch_dtype
from .library import OPERATORS
from .memory import Memory
from .packing import Packer
from .plan import Buffer


class Prepared:
    """One recipe's result. A packed one is remade in place, so kernels stay bound to it."""

    def __init__(self, buffer: Buffer) -> None:
        self._recipe = buffer.recipe
        self._names = [step.attrs["name"] for step in buffer.recipe if step.op == "weight"]
        self._versions: list[Hashable] | None = None
        self._packed = buffer.kind == "packed"
        self.generation = -1
        dtype = torch_dtype(buffer.dtype)
        size = buffer.size * dtype.itemsize
        self.tensor = Memory(size).bytes[:size].view(dtype) if self._packed else torch.empty(0)

    def refresh(self, weights: Mapping[str, Weight], pack: Packer | None) -> None:
        versions = [weights[name].version for name in self._names]
        if versions != self._versions:
            self._versions = None  # in case the work is interrupted
            self._make(weights, pack)
            self._versions = versions

    def _make(self, weights: Mapping[str, Weight], pack: Packer | None) -> None:
        values: list[torch.Tensor] = []
        for step in self._recipe:
            args = [values[i] for i in step.args]
            if step.op == "pack":
                assert pack
                pack(step.attrs, args[0], self.tensor)
                return
            if step.op == "weight":
                values.append(weights[step.attrs["name"]].read().detach().cpu())
            else:
                values.append(OPERATORS[step.op](*args, **step.attrs))
        if self._packed:
            self.tensor.view(values[-1].shape).copy_(values[-1])
        else:
            self.tensor = values[-1]


class PreparedWeights:
    """Holds a value for as long as a loaded build uses it. Take `lock` while using any."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._values: weakref.WeakValueDictionary[str, Prepared] = weakref.WeakValueDictionary()
        self._weights: Mapping[str, Weight] | None = None
        self._generation = 0

    def get(self, buffer: Buffer) -> Prepared:
        key = repr(buffer)
        value = self._values.get(key) or Prepared(buffer)
        self._values[key] = value
        return value

    def refresh(
        self, values: Sequence[Prepared], weights: Mapping[str, Weight], pack: Packer | None
    ) -> None:
        if weights is not self._weights:
            self._generation += 1
            self._weights = weights
        for value in values:
            if value.generation != self._generation:
                value.refresh(weights, pack)
                value.generation = self._generation
