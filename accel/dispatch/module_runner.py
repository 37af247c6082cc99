"""One call's way through a module that is compiled whole: guard, look up, run."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from torch import nn

from accel.capture.call import Entry, forward
from accel.dispatch.budgets import Idleness
from accel.dispatch.builds import Builds
from accel.dispatch.configuration import Configuration
from accel.dispatch.contest import Contest
from accel.dispatch.contexts import CallContext, open_context, require_capturable
from accel.dispatch.forking import CallLock
from accel.dispatch.lookup import Captures
from accel.dispatch.records import Record
from accel.dispatch.refusals import BuildRejectedError, Refused
from accel.errors import UnsupportedError
from accel.guard.current import Guard
from accel.guard.side_effects import SideEffects
from accel.guard.snapshot import Snapshot


class ModuleRunner:
    """`captures` may be shared with other modules, so that equal ones are traced once."""

    def __init__(
        self, module: nn.Module, config: Configuration, lock: CallLock, captures: Captures
    ) -> None:
        self.config = config
        self.record = Record(config.backend_name, config.precision)
        self._module, self._lock = module, lock
        self._guard = Guard(module, config.store)
        self._builds = Builds(self.record, captures)
        self._executor = Contest(config, self._builds, self.record)
        self._side_effects = SideEffects(self._guard)
        self._idleness = Idleness()

    def attempt(
        self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        """Return the call's result, or `Refused`."""
        if self.config.refusal:
            return Refused(self.config.refusal.rstrip("."), lambda: None, kind=BuildRejectedError)
        snapshot, start = None, time.perf_counter()
        with self._lock:
            try:
                require_capturable(self._module, original)
                snapshot = self._guard.snapshot()
                self._idleness.note_use()
                self._side_effects.require_ended(snapshot)
                self.record.guard_seconds += time.perf_counter() - start
                return self._answer(snapshot, args, kwargs, rehearsing)
            except UnsupportedError as error:
                return Refused(
                    reason=str(error).rstrip("."),
                    after=self._side_effects.before_eager_call(error, snapshot),
                    kind=type(error),
                    is_lasting=snapshot is None,
                    error=error if self.config.strict else None,
                )

    def note_idle_call(self) -> None:
        """This may free the builds and their packed weights. A later call loads them again."""
        with self._lock:
            if self._idleness.frees_now():
                self._builds.unload_all()

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        """What the module's `forward` would return. A language model's takes several runs."""
        return self._run(snapshot, forward, args, kwargs, rehearsing)

    def _run(
        self,
        snapshot: Snapshot,
        entry: Entry,
        args: tuple,
        kwargs: dict[str, Any],
        rehearsing: bool,
        vet: Callable[[CallContext], None] | None = None,
    ) -> Any:
        name, store, start = self.config.label, self.config.store, time.perf_counter()
        # A language model's steps have fixed sizes, and share a cache that no other call may touch.
        lock = self._lock if entry is forward else None
        may_open = entry is forward and not rehearsing and self._executor.resizes
        with open_context(name, store, self._guard, snapshot, args, kwargs, entry, lock) as context:
            self.record.guard_seconds += time.perf_counter() - start
            self.record.guard_seconds += self._builds.captures.find(context, may_open=may_open)
            if vet:
                vet(context)
            outputs = self._executor.outputs(context, rehearsing)
            for number in context.capture.normed:
                context.state.normed[number].refresh()
        return context.finish(outputs)
