"""What a build stores beside its kernels: the calls to make, and where each value lives."""

from __future__ import annotations

import functools
import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .dtypes import torch_dtype
from .layout import broadcast_strides

PLAN = "plan.json"


@dataclass(frozen=True)
class Operation:
    """Part of a recipe. Its arguments are the positions of earlier operations."""

    op: str
    attrs: dict[str, Any]
    args: list[int]


@dataclass
class Buffer:
    """`size` elements of one `kind`:

    input:   the caller's tensor number `at`
    output:  made afresh for each call
    kept:    a stage's result, which later calls may use again
    arena:   `at` bytes into the arena
    packed:  made from weights by `recipe`, in memory of our own, for a kernel
    fixed:   made from weights by `recipe`, for PyTorch
    """

    kind: str
    dtype: str
    size: int
    at: int = 0
    recipe: list[Operation] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return self.size * torch_dtype(self.dtype).itemsize


@dataclass(frozen=True)
class View:
    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def steps(self) -> list[int]:
        return broadcast_strides(self.shape, self.strides)

    def same_place(self, other: View) -> bool:
        return (self.buffer, self.offset, self.steps) == (other.buffer, other.offset, other.steps)

    def narrowed(self, axis: int, begin: int, shape: tuple[int, ...]) -> View:
        return replace(self, offset=self.offset + begin * self.strides[axis], shape=shape)


@dataclass(frozen=True)
class Step:
    """A call of one of our kernels, if `op` is "kernel", or else of an operator in `library`."""

    op: str
    attrs: dict[str, Any]
    args: list[View]
    out: View


@dataclass(frozen=True)
class Stage:
    """`steps` that depend only on the buffers `inputs`. Other steps read their buffers `kept`."""

    inputs: list[int]
    steps: list[int]
    kept: list[int]


@dataclass(frozen=True)
class Plan:
    buffers: list[Buffer]
    steps: list[Step]
    outputs: list[View]
    arena_bytes: int
    library_share: float
    stages: list[Stage] = field(default_factory=list)

    @functools.cached_property
    def stage_of(self) -> list[int | None]:
        """For each step."""
        found = {step: at for at, stage in enumerate(self.stages) for step in stage.steps}
        return [found.get(step) for step in range(len(self.steps))]

    @property
    def kernel_names(self) -> frozenset[str]:
        return frozenset(map(self._name, self.steps))

    def _name(self, step: Step) -> str:
        """A kernel with the weights that it reads, which decide how exact it is."""
        name = step.attrs.get("symbol") or step.attrs.get("op") or step.op
        recipes = (self.buffers[view.buffer].recipe for view in step.args)
        weights = [op.attrs["name"] for recipe in recipes for op in recipe if op.op == "weight"]
        return f"{name}:{hashlib.sha256(repr(weights).encode()).hexdigest()[:8]}"

    @property
    def movable(self) -> frozenset[str]:
        """The layers that some tally can move."""
        recipes = (buffer.recipe[-1] for buffer in self.buffers if buffer.recipe)
        attrs = [each.attrs for each in self.steps] + [each.attrs for each in recipes]
        return frozenset(name for each in attrs for name in each.get("moves", ()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self, default=vars), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Plan:
        plan = json.loads(path.read_bytes())
        buffers = [
            Buffer(**buffer | {"recipe": [Operation(**op) for op in buffer["recipe"]]})
            for buffer in plan["buffers"]
        ]
        steps = [
            Step(step["op"], step["attrs"], [View(**v) for v in step["args"]], View(**step["out"]))
            for step in plan["steps"]
        ]
        outputs = [View(**view) for view in plan["outputs"]]
        stages = [Stage(**stage) for stage in plan["stages"]]
        return cls(buffers, steps, outputs, plan["arena_bytes"], plan["library_share"], stages)
