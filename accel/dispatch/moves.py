"""Keeps the layers that a backend's error bound has moved to more exact forms, by checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeGuard

import torch

from accel.dispatch.contexts import CallContext
from accel.errors import UnsupportedError, summarise
from accel.protocol import Compiler, Executable, InexactError, Movable, Precision
from accel.store import layer_choices
from accel.store.journal import Journal
from accel.support.lru import LruCache


def is_movable(executable: Executable) -> TypeGuard[Movable]:
    return hasattr(executable, "move")


class Moves:
    """For all sizes and forms of call. `forms` maps each layer's name to its form."""

    def __init__(self, journal: Journal, tuned: Mapping[str, str]) -> None:
        self._journal, self._tuned = journal, tuned
        self.forms = self._latest()

    def add(self, context: CallContext, moves: Mapping[str, str]) -> None:
        self._journal.append(dict(moves), context.description)
        self.forms = self._latest()

    def apply(
        self, context: CallContext, executable: Executable, trial: Mapping[str, str] | None = None
    ) -> None:
        """`trial` has further moves, which are not kept."""
        if not is_movable(executable):
            return
        try:
            executable.move(context, {**trial, **self.forms} if trial else self.forms)
        except OSError as error:
            raise UnsupportedError(context.store.cannot_write(error)) from error
        except Exception as error:
            raise UnsupportedError(f"moving a layer failed ({summarise(error)})") from error

    def run(
        self, context: CallContext, executable: Executable, trial: Mapping[str, str] | None = None
    ) -> tuple[list[torch.Tensor], bool]:
        """Move layers until none asks to. Return the outputs, and whether they are in doubt."""
        if trial is not None:
            self.apply(context, executable, trial)
        while True:
            try:
                return context.run(executable), False
            except InexactError as inexact:
                if inexact.moves.items() <= self.forms.items():
                    return inexact.outputs, True
                self.add(context, inexact.moves)
            self.apply(context, executable, trial)

    def _latest(self) -> dict[str, str]:
        entries = self._tuned, *self._journal.entries
        return {name: form for entry in entries for name, form in entry.items()}


class MovesByCheckpoint:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._moves: LruCache[Moves] = LruCache(64)

    def of(
        self, context: CallContext, compiler: Compiler, precision: Precision, is_flat: bool
    ) -> Moves:
        """Flat inputs have moves of their own, so that a warm-up slows no real call."""
        subject = context.state.checkpoint, is_flat
        return self._moves.fetch(
            (subject, compiler), self._new, context, compiler, precision, subject
        )

    def _new(
        self, context: CallContext, compiler: Compiler, precision: Precision, subject: object
    ) -> Moves:
        store, tuned = context.store, {}
        if precision == "mixed":
            path = layer_choices.path_of(store.tuning_dir, self._backend, context.state.checkpoint)
            tuned = layer_choices.read(path)
        return Moves(Journal(store, ["moves", self._backend, compiler.key, subject, tuned]), tuned)
