"""One submodule that tries to run compiled within its component's Python."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from accel.capture import kv_caches
from accel.capture.call import forward
from accel.dispatch import budgets
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext
from accel.dispatch.forking import CallLock
from accel.dispatch.lookup import Captures
from accel.dispatch.module_runner import ModuleRunner
from accel.dispatch.refusals import Refused, TooSmallError
from accel.guard.current import State
from accel.guard.side_effects import SideEffectError
from accel.guard.snapshot import Snapshot
from accel.support.lru import LruCache

# Under backend="auto". Eager does this many FLOPs in about the time that a compiled call costs.
LEAST_FLOPS = 20_000_000
TOO_SMALL = "it is too small to gain from a build"


class RegionRunner(ModuleRunner):
    def __init__(
        self, module: nn.Module, config: Configuration, lock: CallLock, captures: Captures
    ) -> None:
        super().__init__(module, config, lock, captures)
        self.changes = budgets.Changes()
        self.flops, self.was_divided = 0, False  # In its last attempt.
        self._has_changed = False
        self._state: Callable[[], State | None] = lambda: None
        self._subjects: LruCache[bool] = LruCache(64)

    def attempt(
        self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        self._has_changed, start = False, time.perf_counter()
        outcome = super().attempt(original, args, kwargs, rehearsing)
        self.changes.note_attempt(self._has_changed, time.perf_counter() - start)
        self.was_divided = type(outcome) is Refused and outcome.is_divisible
        return outcome

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        kv_caches.require_none((*args, *kwargs.values()))
        try:
            return self._run(snapshot, forward, args, kwargs, rehearsing, self._vet)
        except SideEffectError as error:
            self._meet((snapshot.key, error.footprint and error.footprint.digest))
            raise

    def _vet(self, context: CallContext) -> None:
        self._meet(context.subject)
        if self._state() is not context.state:
            self._state, self._has_changed = weakref.ref(context.state), True
        self.flops = context.capture.flops
        if self.config.may_yield and self.flops < LEAST_FLOPS:
            raise TooSmallError(TOO_SMALL)

    def _meet(self, subject: object) -> None:
        if not self._subjects.recall(subject):
            self._has_changed = self._subjects.keep(subject, True)
