"""Stops a model that changes its own state on every call from being traced on every call."""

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
    """Calls are refused untraced until one changes nothing, or other code changes the state."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._after_last_call: tuple[Snapshot, Footprint, str] | None = None

    def require_ended(self, snapshot: Snapshot) -> None:
        if self._after_last_call:
            earlier, footprint, reason = self._after_last_call
            if earlier is snapshot and not footprint.watch.changed():
                raise SideEffectError(reason, footprint)
            self._after_last_call = None

    def before_eager_call(self, cause: Exception, snapshot: Snapshot | None) -> Callable[[], None]:
        """Return what to call after it."""
        self._after_last_call = None
        if not (isinstance(cause, SideEffectError) and snapshot):
            return lambda: None
        reason, before = str(cause), cause.footprint or Footprint(snapshot.describer, Reads())

        def after() -> None:
            if snapshot.watch.changed() or before.watch.changed():
                with contextlib.suppress(UnsupportedError):
                    now = self._guard.snapshot()
                    self._after_last_call = now, Footprint(now.describer, before.reads), reason

        return after
