"""One call's way through a compiled component: guard, look up, run, or fall back."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from accel.capture.call import Entry, forward
from accel.dispatch import rehearsal
from accel.dispatch.builds import Builds
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext, inside_accel, open_context, require_capturable
from accel.dispatch.executor import Executor
from accel.dispatch.forking import CallLock
from accel.dispatch.records import Record
from accel.errors import AccelError, FallbackWarning, UnsupportedError
from accel.guard.current import Guard
from accel.guard.side_effects import SideEffects
from accel.guard.snapshot import Snapshot
from accel.model import swap


class Runner:
    def __init__(self, module: nn.Module, config: Configuration) -> None:
        self.config = config
        self.record = Record(config.backend_name, config.precision)
        self._module = module
        self._guard = Guard(module)
        self._builds = Builds(self.record)
        self._executor = Executor(config, self._builds, self.record)
        self._side_effects = SideEffects(self._guard)
        self._lock = CallLock()
        self._warned: set[str] = set()

    def for_copy(self, module: nn.Module) -> Runner:
        return type(self)(module, self.config)

    @property
    def missing_hardware(self) -> str | None:
        return self._executor.missing_hardware

    def is_like(self, other: Runner) -> bool:
        """Whether taking its place would change nothing. New tuning records change the key."""
        return self.config == other.config and self._executor.key == other._executor.key

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if inside_accel.get():
            return original(*args, **kwargs)
        if (under_way := rehearsal.current.get()) is not None:
            run = functools.partial(self._dispatch, original, args, kwargs, under_way)
            return under_way.once(self, (args, kwargs), run)
        return self._dispatch(original, args, kwargs, None)

    def _dispatch(
        self,
        original: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        rehearsing: rehearsal.Rehearsal | None,
    ) -> Any:
        snapshot, start = None, time.perf_counter()
        try:
            with self._lock:
                require_capturable(self._module, original)
                snapshot = self._guard.snapshot()
                self._side_effects.require_ended(snapshot)
                self.record.guard_seconds += time.perf_counter() - start
                result = self._answer(snapshot, args, kwargs, rehearsing is not None)
                self.record.compiled_calls += not rehearsing
                return result
        except UnsupportedError as error:
            reason = str(error).rstrip(".")
            with self._lock:
                after_eager_call = self._side_effects.before_eager_call(error, snapshot)
            if not rehearsing:
                self._require_hardware()
            self._require_lenient(reason, error)
        # The call comes first: if the fault is the caller's, its own error is the one to see.
        result = None if rehearsing and rehearsing.bare else original(*args, **kwargs)
        with self._lock:
            after_eager_call()
            self.record.eager_calls += not rehearsing
            self._warn_once(reason)
        return result

    def count_eager(self, reason: str) -> None:
        """Note a call that has gone round this runner."""
        if not inside_accel.get():
            self._require_lenient(reason, None)
            with self._lock:
                self.record.eager_calls += rehearsal.current.get() is None
                self._warn_once(reason)

    def _require_lenient(self, reason: str, cause: Exception | None) -> None:
        if self.config.strict:
            self.record.reason = reason
            raise UnsupportedError(
                f"{self.config.name} cannot run compiled: {reason}. Without strict=True it "
                "would run eagerly."
            ) from cause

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
        name, store, start = self.config.name, self.config.store, time.perf_counter()
        with open_context(name, store, self._guard, snapshot, args, kwargs, entry) as context:
            self.record.guard_seconds += time.perf_counter() - start
            self.record.guard_seconds += self._builds.captures.find(context)
            if vet:
                vet(context)
            outputs = self._executor.outputs(context, rehearsing)
        return context.finish(outputs)

    def _require_hardware(self) -> None:
        """Running eagerly would hide that the builds are for another machine."""
        if missing := self.missing_hardware:
            raise AccelError(
                f"{self.config.name} is built for {self.config.target!r}, which needs "
                f"{missing}. Copy {self.config.store.work_dir} to a machine that has it, or "
                "undo with `accel.restore(model)`."
            ) from None

    def _warn_once(self, reason: str) -> None:
        self.record.reason = reason
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"accel: {self.config.name} runs eagerly: {reason}."
            warnings.warn(message, FallbackWarning, stacklevel=2)


def runners_of(components: Mapping[str, nn.Module]) -> dict[str, Runner]:
    """Those of the components that are compiled."""
    handlers = {name: swap.handler_of(module) for name, module in components.items()}
    return {name: each for name, each in handlers.items() if isinstance(each, Runner)}
