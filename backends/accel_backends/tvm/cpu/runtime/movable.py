"""A loaded build whose layers can move to more exact forms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from accel.protocol import Context, Weight

from .program import Program

# A build's module before its target's passes, which run on it again when a layer moves.
FUSED = "fused.json.zlib"
Replan = Callable[[Context, Mapping[str, str]], Program]


class MovableProgram:
    """Forwards to one `Program` at a time. Layers that do not move keep their packed weights."""

    def __init__(self, program: Program, replan: Replan, moved: Mapping[str, str] = {}) -> None:
        self.program, self._replan = program, replan
        self._movable = program.plan.movable.union(moved)
        self._moved = moved

    def __getattr__(self, name: str) -> Any:
        return getattr(self.program, name)

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        return self.program(weights, inputs)

    def move(self, context: Context, forms: Mapping[str, str]) -> None:
        moved = {name: form for name, form in forms.items() if name in self._movable}
        if moved != self._moved:
            self.program, self._moved = self._replan(context, moved), moved
            self._movable |= self.program.plan.movable
