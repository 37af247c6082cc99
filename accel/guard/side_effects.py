"""Spares a model that changes its own state on each call from being traced on each, in vain."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from accel.errors import UnsupportedError
from accel.guard.current import Guard
from accel.guard.footprint import Footprint
from accel.guard.reads import Reads
from accel.guard.snapshot import Snapshot


class SideEffectError(UnsupportedError):
    """A call changes Python state, or may do so past the point at which its trace was stopped."""

    def __init__(self, reason: str, footprint: Footprint | None = None) -> None:
        super().__init__(reason)
        self.footprint = footprint


class SideEffects:
    """Calls stay eager until one changes nothing, or until something else changes the state."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._left: tuple[Snapshot, Footprint, str] | None = None  # By the last eager call.

    def require_ended(self, snapshot: Snapshot) -> None:
        if self._left:
            earlier, footprint, reason = self._left
            if earlier is snapshot and not footprint.watch.changed():
                raise SideEffectError(reason, footprint)
            self._left = None

    def before_eager_call(self, cause: Exception, snapshot: Snapshot | None) -> Callable[[], None]:
        """Return what to call after it."""
        self._left = None
        if not (isinstance(cause, SideEffectError) and snapshot):
            return lambda: None
        reason, before = str(cause), cause.footprint or Footprint(snapshot.describer, Reads())

        def after() -> None:
            if snapshot.watch.changed() or before.watch.changed():
                with contextlib.suppress(UnsupportedError):
                    now = self._guard.snapshot()
                    self._left = now, Footprint(now.describer, before.reads), reason

        return after
