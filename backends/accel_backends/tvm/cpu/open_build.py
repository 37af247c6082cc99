"""A build for any size: the fused module with formulas for sizes, planned for each in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from accel.protocol import Context, without_collections
from accel.sizes import Sizes

from ..graph.ir import Module
from ..graph.open_form import OpenModule
from .runtime.movable import MovableProgram
from .runtime.program import Program

MakeProgram = Callable[[Context, Module, Mapping[str, str]], Program]


class OpenProgram:
    def __init__(self, folder: Path, make: MakeProgram) -> None:
        self._module, self._make = OpenModule(folder), make
        self._moved: Mapping[str, str] = {}  # The next size most likely needs the same.

    def at(self, context: Context, sizes: Sizes) -> MovableProgram | None:
        if not self._module.takes(sizes):
            return None
        plan = functools.partial(self._plan, sizes)
        return MovableProgram(plan(context, self._moved), plan, self._moved)

    @without_collections()
    def _plan(self, sizes: Sizes, context: Context, moved: Mapping[str, str]) -> Program:
        program = self._make(context, self._module.at(sizes), moved)
        program.kernels |= {self._module.name}
        self._moved = moved
        return program
