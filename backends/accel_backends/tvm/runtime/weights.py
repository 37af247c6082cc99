"""Following a plan's recipes, which make its buffers from weights."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from accel.protocol import Weight

from ...shared.derived import Derived, DerivedValues
from .dtypes import torch_dtype
from .library import OPERATORS
from .memory import Memory
from .plan import Buffer, Operation, Plan

# Takes a recipe that ends by packing weights, the weights, and where to put them.
Pack = Callable[[Sequence[Operation], Mapping[str, Weight], torch.Tensor], None]
_CPU = torch.device("cpu")


def read(weight: Weight, once: bool) -> torch.Tensor:
    return (getattr(weight, "read_once", weight.read) if once else weight.read)().detach()


def follow(
    recipe: Sequence[Operation],
    weights: Mapping[str, Weight],
    once: bool,
    device: torch.device = _CPU,
) -> tuple[torch.Tensor, bool]:
    """A recipe's result, and whether that is a view of the user's tensor."""
    values: list[torch.Tensor] = []
    sources: list[torch.Tensor] = []
    for step in recipe:
        if step.op == "weight":
            value = read(weight := weights[step.attrs["name"]], once)
            sources += [] if getattr(weight, "encoded", None) else [value]
        else:
            value = OPERATORS[step.op](*(values[i] for i in step.args), **step.attrs)
        values.append(value.to(device))
    if values[-1].is_mkldnn:
        return values[-1], False
    storage = values[-1].untyped_storage()
    return values[-1], any(source.untyped_storage() is storage for source in sources)


class Prepared(Derived):
    """One recipe's result. A packed one is remade in place, so kernels stay bound to it."""

    def __init__(self, buffer: Buffer) -> None:
        super().__init__([step.attrs["name"] for step in buffer.recipe if step.op == "weight"])
        self._recipe, self._dtype = buffer.recipe, torch_dtype(buffer.dtype)
        self._packed = buffer.kind == "packed"
        self.tensor = torch.empty(0)
        self.memory = self._allocate(buffer.bytes) if self._packed else None

    @property
    def missing_bytes(self) -> int:
        """A packed one's pages are taken only when it is first made."""
        return self.tensor.nbytes if self._versions is None else 0

    @property
    def _compute(self) -> torch.device:
        return _CPU

    def _allocate(self, size: int) -> Any:
        memory = Memory(size)
        self.tensor = memory.bytes[:size].view(self._dtype)
        return memory

    def _store(self, value: torch.Tensor) -> None:
        self.tensor.view(value.shape).copy_(value)

    def _make(self, weights: Mapping[str, Weight], pack: Pack | None) -> None:
        if self._recipe[-1].op == "pack":
            assert pack
            pack(self._recipe, weights, self.tensor)
        elif self._packed:
            self._store(follow(self._recipe, weights, True, self._compute)[0])
        else:
            self.tensor, self.is_alias = follow(self._recipe, weights, False, self._compute)


class PreparedWeights(DerivedValues[Prepared]):
    def __init__(self, kind: Callable[[Buffer], Prepared] = Prepared) -> None:
        super().__init__()
        self._kind = kind

    def of(self, plan: Plan) -> dict[int, Prepared]:
        """The values that a plan reads, by the numbers of their buffers."""
        return {n: self._get(buffer) for n, buffer in enumerate(plan.buffers) if buffer.recipe}

    def other_form(self, buffer: Buffer, kind: Callable[[Buffer], Any]) -> Any:
        """Another value from the same recipe, which builds share in the same way."""
        key = kind, repr(buffer)
        return self._values.get(key) or self._values.setdefault(key, kind(buffer))

    def _get(self, buffer: Buffer) -> Prepared:
        key = json.dumps(buffer, default=vars)
        return self._values.get(key) or self._values.setdefault(key, self._kind(buffer))
