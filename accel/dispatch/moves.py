"""Keeps the layers that a backend's error bound has moved to more exact forms, by checkpoint."""

from __future__ import annotations

from typing import TypeGuard

import torch

from accel.dispatch.contexts import CallContext
from accel.errors import UnsupportedError, summarise
from accel.protocol import Compiler, Executable, InexactError, Movable
from accel.store.journal import Journal
from accel.support.lru import LruCache


def is_movable(executable: Executable) -> TypeGuard[Movable]:
    return hasattr(executable, "move")


class Moves:
    """For all sizes and forms of call. `forms` maps each layer's name to its form."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.forms = self._latest()

    def apply(self, context: CallContext, executable: Executable) -> None:
        if not is_movable(executable):
            return
        try:
            executable.move(context, self.forms)
        except OSError as error:
            raise UnsupportedError(context.store.cannot_write(error)) from error
        except Exception as error:
            raise UnsupportedError(f"moving a layer failed ({summarise(error)})") from error

    def run(self, context: CallContext, executable: Executable) -> tuple[list[torch.Tensor], bool]:
        """Move layers until none asks to. Return the outputs, and whether they are in doubt."""
        while True:
            try:
                return context.run(executable), False
            except InexactError as inexact:
                if inexact.moves.items() <= self.forms.items():
                    return inexact.outputs, True
                self._journal.append(dict(inexact.moves), context.description)
            self.forms = self._latest()
            self.apply(context, executable)

    def _latest(self) -> dict[str, str]:
        return {name: form for entry in self._journal.entries for name, form in entry.items()}


class MovesByCheckpoint:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._moves: LruCache[Moves] = LruCache(64)

    def of(self, context: CallContext, compiler: Compiler, is_flat: bool) -> Moves:
        """Flat inputs have moves of their own, so that a warm-up slows no real call."""
        subject = context.state.checkpoint, is_flat
        return self._moves.fetch((subject, compiler), self._new, context, compiler, subject)

    def _new(self, context: CallContext, compiler: Compiler, subject: object) -> Moves:
        return Moves(Journal(context.store, ["moves", self._backend, compiler.key, subject]))
