"""A compiled component: each call runs whole, else in regions, else eagerly."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from accel.dispatch import moving, rehearsal
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import inside_accel
from accel.dispatch.flop_counter import uncounted
from accel.dispatch.forking import CallLock
from accel.dispatch.lookup import Captures
from accel.dispatch.module_runner import ModuleRunner
from accel.dispatch.refusals import Refused
from accel.dispatch.regions import RegionHandler, Regions, attach
from accel.errors import AccelError, FallbackWarning, UnsupportedError
from accel.model import swap


class Runner(ModuleRunner):
    def __init__(self, module: nn.Module, config: Configuration) -> None:
        super().__init__(module, config, CallLock(), Captures())
        needs_copies = not self._executor.keeps_within_memory
        self._regions = Regions(module, config, self._lock, self.record, needs_copies)
        # Apart, since a call that runs whole frees the others.
        self._parts = Regions(module, config, self._lock, self.record, needs_copies)
        self._warned: set[str] = set()

    def for_copy(self, module: nn.Module) -> Runner:
        attach(module)
        return type(self)(module, self.config)

    @property
    def missing_hardware(self) -> str | None:
        return self._executor.missing_hardware

    def is_like(self, other: Runner) -> bool:
        """Whether the two have the same settings and tuning records."""
        return self.config == other.config and self._executor.key == other._executor.key

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if inside_accel.get():
            return original(*args, **kwargs)
        if (under_way := rehearsal.current.get()) is not None:
            run = functools.partial(self._dispatch, original, args, kwargs, under_way)
            return uncounted(under_way.once, self, (args, kwargs), run)
        return uncounted(self._dispatch, original, args, kwargs, None)

    def count_eager(self, reason: str) -> None:
        """Note a call that has gone round this runner."""
        if not inside_accel.get():
            self._count(False, reason)

    def following(self, convert: moving.Convert) -> moving.Convert:
        return moving.following(convert, self._unload)

    def _unload(self) -> None:
        """The builds' copies of the weights would stay behind on the device that it leaves."""
        with self._lock:
            self._builds.unload_all()
            self._regions.unload()

    def run_part(
        self, part: nn.Module, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        """A submodule that is called from outside `forward` counts as a call in regions."""
        reason = f"its {type(part).__name__} is called from outside its `forward`"
        if self.missing_hardware or not self._parts.may_serve((args, kwargs)):
            self._count(False, reason)
            return original(*args, **kwargs)
        call = functools.partial(RegionHandler(part), original, args, kwargs)
        result, is_compiled = self._parts.run(call, reason)
        self._count(is_compiled, reason)
        return result

    def _dispatch(
        self,
        original: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        rehearsing: rehearsal.Rehearsal | None,
    ) -> Any:
        refused = result = self.attempt(original, args, kwargs, rehearsing is not None)
        if type(refused) is not Refused:
            with self._lock:
                self.record.compiled_calls += not rehearsing
                self._regions.note_whole_call()
            return result
        if not rehearsing:
            self._require_hardware()
        divides = refused.is_divisible and not self.missing_hardware
        if divides and refused.is_lasting:
            self.note_idle_call()
        divides = divides and self._regions.may_serve((args, kwargs))
        if rehearsing and rehearsing.bare and divides:
            return None  # Running its Python could have side effects.
        if not divides:
            self._require_lenient(refused.reason, refused.error)
        # The call comes first: if the fault is the caller's, its own error is the one to see.
        call, is_compiled = functools.partial(original, *args, **kwargs), False
        if divides:
            result, is_compiled = self._regions.run(call, refused.reason)
        else:
            result = None if rehearsing and rehearsing.bare else call()
        with self._lock:
            refused.after()
        self._count(is_compiled, refused.reason, refused.error)
        return result

    def _require_lenient(self, reason: str, cause: Exception | None) -> None:
        if self.config.strict:
            self.record.reason = reason
            raise UnsupportedError(
                f"{self.config.name} cannot run compiled: {reason}. Without strict=True it "
                "would run eagerly."
            ) from cause

    def _require_hardware(self) -> None:
        """Running eagerly would hide that the builds are for another machine."""
        if missing := self.missing_hardware:
            raise AccelError(
                f"{self.config.name} is built for {self.config.target!r}, which needs "
                f"{missing}. Copy {self.config.store.work_dir} to a machine that has it, or "
                "undo with `accel.restore(model)`."
            ) from None

    def _count(self, is_compiled: bool, reason: str, cause: Exception | None = None) -> None:
        is_real = rehearsal.current.get() is None
        with self._lock:
            if is_compiled:
                self.record.compiled_calls += is_real
                return
            self._require_lenient(reason, cause)
            self.record.eager_calls += is_real
            self.record.reason = reason
            if reason not in self._warned:
                self._warned.add(reason)
                message = f"accel: {self.config.name} runs eagerly: {reason}."
                warnings.warn(message, FallbackWarning, stacklevel=2)


def runners_of(components: Mapping[str, nn.Module]) -> dict[str, Runner]:
    """Those of the components that are compiled."""
    handlers = {name: swap.handler_of(module) for name, module in components.items()}
    return {name: each for name, each in handlers.items() if isinstance(each, Runner)}
