"""A build for any size: the fused module with formulas for sizes, planned for each in memory."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from accel.protocol import Context
from accel.sizes import Sizes, evaluate

from ..graph.ir import Module
from .runtime.movable import MovableProgram
from .runtime.program import Program

_FILE = "open.json"
MakeProgram = Callable[[Context, Module, Mapping[str, str]], Program]


def save(folder: Path, fused: Module, conditions: str) -> None:
    (folder / _FILE).write_text(json.dumps([conditions, fused.to_json()]), encoding="utf-8")


class OpenProgram:
    def __init__(self, folder: Path, make: MakeProgram) -> None:
        self._conditions, self._fused = json.loads((folder / _FILE).read_bytes())
        self._make = make
        self._name = f"open:{hashlib.sha256(self._fused.encode()).hexdigest()[:8]}"
        self._moved: Mapping[str, str] = {}  # The next size most likely needs the same.

    def at(self, context: Context, sizes: Sizes) -> MovableProgram | None:
        if not evaluate(self._conditions, sizes):
            return None
        plan = functools.partial(self._plan, sizes)
        return MovableProgram(plan(context, self._moved), plan, self._moved)

    def _plan(self, sizes: Sizes, context: Context, moved: Mapping[str, str]) -> Program:
        program = self._make(context, Module.from_json(self._fused, sizes), moved)
        program.kernels |= {self._name}  # So the symbolic trace gets a check of its own.
        self._moved = moved
        return program
