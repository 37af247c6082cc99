"""One call's way through a compiled component: guard, look up, run, check, or fall back."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from accel import check, rehearsal
from accel.builds import Builds
from accel.capture.call import Entry, forward
from accel.choices import Choices
from accel.errors import AccelError, FallbackWarning, SideEffectError, UnsupportedError, summarise
from accel.guard.current import Guard
from accel.guard.snapshot import Snapshot
from accel.jobs import Job, open_job, require_capturable, within_job
from accel.protocol import Compiler, Precision
from accel.records import Record

_CPU = torch.device("cpu")


class Runner:
    def __init__(self, module: nn.Module, choices: Choices) -> None:
        self.choices = choices
        self.record = Record(choices.backend_name, choices.precision)
        self._module = module
        self._guard = Guard(module)
        self._builds = Builds(self.record)
        self._verdicts = check.Verdicts(choices.backend_name)
        self._compilers: dict[tuple[torch.device, Precision], Compiler] = {}
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self._left_by_call: Snapshot | None = None

    def for_copy(self, module: nn.Module) -> Runner:
        return type(self)(module, self.choices)

    def serves(self, choices: Choices, device: torch.device, compiler: Compiler) -> bool:
        """Whether compiling again would change nothing. New tuning records change the key."""
        mine = self.choices
        return mine == choices and self._compiler(device, mine.precision).key == compiler.key

    def _compiler(self, device: torch.device, precision: Precision) -> Compiler:
        if (device, precision) not in self._compilers:
            self._compilers[device, precision] = self.choices.compiler(device, precision)
        return self._compilers[device, precision]

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() or within_job.get():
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
                if snapshot is self._left_by_call:  # A new state each call, to be traced in vain.
                    raise SideEffectError(self.record.reason)
                self.record.guard_seconds += time.perf_counter() - start
                result = self._answer(snapshot, args, kwargs, rehearsing is not None)
                self.record.compiled_calls += not rehearsing
                return result
        except UnsupportedError as error:
            reason, has_side_effects = str(error).rstrip("."), isinstance(error, SideEffectError)
            if self.choices.target is not None and not rehearsing:
                self._require_hardware(self._compiler(_CPU, self.choices.precision))
            if self.choices.strict:
                self.record.reason = reason
                raise UnsupportedError(
                    f"{self.choices.name} cannot run compiled: {reason}. Without strict=True it "
                    "would run eagerly."
                ) from error
        # The call comes first: if the fault is the caller's, its own error is the one to see.
        result = None if rehearsing and rehearsing.bare else original(*args, **kwargs)
        with self._lock:
            self._left_by_call = None
            if has_side_effects and snapshot and snapshot.watch.changed():
                with contextlib.suppress(UnsupportedError):
                    self._left_by_call = self._guard.snapshot()
            self.record.eager_calls += not rehearsing
            self._warn_once(reason)
        return result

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
    ) -> Any:
        name, store, start = self.choices.name, self.choices.store, time.perf_counter()
        with open_job(name, store, self._guard, snapshot, args, kwargs, entry) as job:
            self.record.guard_seconds += time.perf_counter() - start
            self._builds.find_capture(job)
            outputs = self._outputs(job, rehearsing)
        return job.capture.result(outputs)

    def _outputs(self, job: Job, rehearsing: bool) -> list[torch.Tensor]:
        """Run at the chosen precision or, if that is off, in fp32."""
        expected = functools.cache(lambda: check.reference(job))
        precisions: list[Precision] = [self.choices.precision, "fp32"]
        allowed = check.tolerance(job, self.choices.precision)
        for precision in dict.fromkeys(precisions):
            compiler = self._compiler_for(job, precision)
            if compiler.missing_hardware and rehearsing:
                self._builds.build_ahead(job, compiler)
                return job.capture.blank_outputs(job.device)
            self._require_hardware(compiler)
            verdict = self._verdicts.of(job, compiler)
            if not verdict.exceeds(allowed):
                outputs = self._run_checked(job, compiler, verdict, expected, allowed)
                self.record.precision, self.record.error = precision, verdict.error
                if outputs is not None:
                    return outputs
                if verdict.exceeds(allowed):
                    self._builds.unload(compiler)
        if not verdict.exceeds(allowed):
            raise UnsupportedError("its build overflows on this input")
        raise UnsupportedError(
            f"its build differs from eager fp32 by {verdict.error:.1e}, over the limit of "
            f"{allowed:.1e}"
        )

    def _run_checked(
        self,
        job: Job,
        compiler: Compiler,
        verdict: check.Verdict,
        expected: Callable[[], list[torch.Tensor]],
        allowed: float,
    ) -> list[torch.Tensor] | None:
        executable = self._builds.find_build(job, compiler)
        self.record.library_share = executable.library_share
        trusted = verdict.covers(job, executable)
        if verdict.exceeds(allowed):
            return None
        try:
            if not trusted:
                expected()  # First, so that its memory is free again before the build's is used.
            with check.without_autocast(job), torch.no_grad():
                outputs = executable(job.weights(), job.capture.gather_inputs(job.call.leaves))
            if trusted and verdict.looks_sound(outputs):
                return outputs
            error = check.relative_error(outputs, expected())
        except Exception as fault:
            raise UnsupportedError(f"running it failed ({summarise(fault)})") from fault
        if not check.is_finite(expected()) and error > allowed:
            # The model itself gives NaN here, which says nothing about the build.
            raise UnsupportedError("its result is not finite even in eager fp32")
        verdict.has_infinities |= any(tensor.isinf().any() for tensor in expected())
        # One extreme input does not condemn a checked build, and zeros alone do not pass one.
        if not trusted and (error > allowed or not check.is_blank(outputs)):
            verdict.add(job, executable, error)
        return outputs if error <= allowed else None

    def _compiler_for(self, job: Job, precision: Precision) -> Compiler:
        try:
            return self._compiler(job.device, precision)
        except AccelError as error:  # The model has moved since it was compiled.
            raise UnsupportedError(str(error)) from error

    def _require_hardware(self, compiler: Compiler) -> None:
        if compiler.missing_hardware:
            raise AccelError(
                f"{self.choices.name} is built for {self.choices.target!r}, which needs "
                f"{compiler.missing_hardware}. Copy {self.choices.store.work_dir} to a machine "
                "that has it, or undo with `accel.restore(model)`."
            )

    def _warn_once(self, reason: str) -> None:
        self.record.reason = reason
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"accel: {self.choices.name} runs eagerly: {reason}."
            warnings.warn(message, FallbackWarning, stacklevel=2)
