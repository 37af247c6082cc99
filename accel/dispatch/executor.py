"""Runs a captured call on its build: at the chosen precision or, if that is off, a higher one."""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from accel.capture.call import forward
from accel.dispatch import admission, check, selection
from accel.dispatch.builds import Builds
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext
from accel.dispatch.input_statistics import InputStatistics, is_flat, statistics_of
from accel.dispatch.moves import Moves, MovesByCheckpoint, is_movable
from accel.dispatch.race import Races
from accel.dispatch.records import Record
from accel.dispatch.refusals import BuildRejectedError, GraphRefusedError, SlowerError
from accel.errors import AccelError, UnsupportedError, summarise
from accel.protocol import Compiler, Executable, LossyLayer, Precision, Resizer

RISING: tuple[Precision, ...] = ("int8", "mixed", "auto", "fp32")
# "mixed" reaches "auto" by itself, a layer at a time.
_FALLBACKS: dict[Precision, tuple[Precision, ...]] = {
    "int8": ("auto", "fp32"),
    "mixed": ("fp32",),
    "auto": ("fp32",),
    "fp32": (),
}

# Tuning answers the calls itself.
Observer = Callable[[Configuration, CallContext, Compiler, Builds], list[torch.Tensor]]
observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


class Executor:
    def __init__(self, config: Configuration, builds: Builds, record: Record) -> None:
        self._config, self._builds, self._record = config, builds, record
        self._precisions = config.precision, *_FALLBACKS[config.precision]
        self._verdicts = check.Verdicts(config.backend_name, config.precision, bool(config.region))
        self._moves = MovesByCheckpoint(config.backend_name)
        self._races = Races(config.backend_name) if config.may_yield else None
        self._compilers: dict[tuple[torch.device, Precision], Compiler] = {}
        self.resizes = False
        self.missing_hardware: str | None  # For the device that the component was last seen on.
        first = self.compiler(config.device, config.precision)
        self.key, self.keeps_within_memory = first.key, getattr(first, "keeps_within_memory", False)

    def compiler(self, device: torch.device, precision: Precision) -> Compiler:
        compiler = self._compilers.get((device, precision))
        if compiler is None:
            compiler = self._config.compiler(device, precision)
            self._compilers[device, precision] = compiler
            self.resizes = isinstance(compiler, Resizer)
        self.missing_hardware = compiler.missing_hardware
        return compiler

    def outputs(self, context: CallContext, rehearsing: bool) -> list[torch.Tensor]:
        try:
            return self._outputs(context, rehearsing)
        except UnsupportedError as error:
            admission.require_to_fall_back(context)  # The cause may be the call's size.
            if isinstance(error, BuildRejectedError | GraphRefusedError):
                raise
            raise BuildRejectedError(str(error)) from error

    def _outputs(self, context: CallContext, rehearsing: bool) -> list[torch.Tensor]:
        if observe := observer.get():
            compiler = self.compiler(context.device, self._config.precision)
            return observe(self._config, context, compiler, self._builds)
        expected, inputs = check.Expected(context), statistics_of(context.call.tensors)
        for precision in self._precisions:
            try:
                compiler = self.compiler(context.device, precision)
            except AccelError as error:  # The model has moved since it was compiled.
                raise UnsupportedError(str(error)) from error
            if context.state.snapshot.is_quantised and not hasattr(compiler, "takes_quantised"):
                raise UnsupportedError('its weights are quantised, which needs backend="tvm"')
            if compiler.missing_hardware:
                if not rehearsing:
                    raise UnsupportedError(f"it needs {compiler.missing_hardware}")
                self._builds.build_ahead(context, compiler)
                return context.capture.blank_outputs(context.device)
            verdict = self._verdicts.of(context, compiler)
            if (failure := verdict.failure_for(inputs)) is None:
                moves = self._moves.of(context, compiler, precision, is_flat(inputs))
                attempt = _CheckedCall(verdict, moves, inputs, expected, precision != "int8")
                outputs = self._try_build(context, compiler, attempt)
                failure = None if outputs is not None else verdict.failure_for(inputs)
                self._record.precision, self._record.moved = precision, moves.forms
                self._record.lossy = [name for x in attempt.lossy for name in x.moves]
                self._record.error = failure or verdict.error
                if outputs is not None:
                    return outputs
                if verdict.only_failed:
                    self._builds.unload(compiler)
            if getattr(compiler, "tolerance", None):  # fp32 would undo what the options ask for.
                break
        if failure is None:
            raise UnsupportedError("its build overflows on this input")
        raise UnsupportedError(
            f"its build differs from eager fp32 by {failure:.1e}, over the limit of "
            f"{verdict.allowed:.1e}"
        )

    def _try_build(
        self, context: CallContext, compiler: Compiler, attempt: _CheckedCall
    ) -> list[torch.Tensor] | None:
        expected = attempt.expected
        race = None
        if self._races and context.call.entry is forward:  # Eager has no language model steps.
            race = self._races.of(context, compiler)
        if not (race and race.eager_wins):
            admission.require_before_build(context)
            executable = self._builds.find_build(context, compiler)
            attempt.moves.apply(context, executable)
            self._record.library_share = executable.library_share
            run = functools.partial(attempt.moves.run, context, executable)
            if race is None or race.eager_wins is False:
                return attempt.checked(run, context, executable)
            timed_run = functools.partial(race.run_build, context, run)
            outputs = attempt.checked(timed_run, context, executable)
            if outputs is not None:
                race.finish(context, run, expected.seconds)
            if not race.eager_wins:
                return outputs
            self._builds.unload(compiler, context.fingerprint)
        name = self._config.backend_name
        raise SlowerError(
            f'PyTorch is faster than its {name} build; backend="{name}" would use that anyway'
        )


@dataclass
class _CheckedCall:
    """One call at one precision."""

    verdict: check.Verdict
    moves: Moves
    inputs: InputStatistics
    expected: check.Expected
    selects: bool  # Whether lossy layers move when the check is near its limit.
    lossy: Sequence[LossyLayer] = ()  # Those that the call ran with.

    def checked(
        self,
        run: Callable[[], tuple[list[torch.Tensor], bool]],
        context: CallContext,
        executable: Executable,
    ) -> list[torch.Tensor] | None:
        """Run it, with a check unless earlier ones cover it. None if it is over the limit."""
        verdict, expected, forms = self.verdict, self.expected, self.moves.forms
        trusted = verdict.covers(executable, self.inputs)
        if not trusted:
            if verdict.failure_for(self.inputs) is not None:  # Another process has just found it.
                return None
            trusted = self._may_skip_check(context, executable)
        (admission.require_to_run if trusted else admission.require_to_check)(context, executable)
        try:
            if not trusted:
                expected.tensors()  # First, so that its memory is free before the build's is used.
            outputs, in_doubt = run()
            self.lossy = getattr(executable, "lossy", ())
            selects = self.selects and bool(self.lossy)
            allowed = selection.limit_for(context, verdict.allowed)
            if trusted:
                noises = selection.noises_of(executable) if selects else {}
                is_covered = verdict.covers_noises(self.inputs, noises, allowed)
                # Check again after a move: the same input may have made other layers inexact.
                trusted = is_covered and self.moves.forms is forms
                trusted = trusted or self._may_skip_check(context, executable)
                if trusted and not (is_covered or in_doubt):  # Only a check limits lossy layers.
                    layers = selection.lossy_layers(executable)
                    self.moves.add(context, selection.moves_keeping(layers, ()))
                    outputs, in_doubt = self.moves.run(context, executable, {})
                    self.lossy, selects = (), False
                if trusted and not in_doubt and verdict.looks_sound(outputs, self.inputs):
                    return outputs
                admission.require_to_check(context, executable)
            error = verdict.measure(outputs, expected.tensors())
            # Values that are not finite say nothing about which layers to move for good.
            is_telling = not in_doubt and (error < math.inf or check.is_finite(expected.tensors()))
            if selects and is_telling and error > selection.MOST * allowed:
                outputs, trusted = self._step_down(context, executable, allowed), False
                error = verdict.measure(outputs, expected.tensors())
        except admission.InsufficientMemoryError:
            raise
        except Exception as fault:
            raise UnsupportedError(f"running it failed ({summarise(fault)})") from fault
        if not check.is_finite(expected.tensors()) and error > verdict.allowed:
            # The model itself gives NaN here, which says nothing about the build.
            raise UnsupportedError("its result is not finite even in eager fp32")
        if any(tensor.isinf().any() for tensor in expected.tensors()):
            verdict.expect_infinities(self.inputs)
        # One overflow does not condemn a checked build, and zeros alone do not pass one.
        if not trusted and (error > verdict.allowed or not check.is_blank(outputs)):
            verdict.add(context, executable, self.inputs, error)
        return outputs if error <= verdict.allowed else None

    def _step_down(
        self, context: CallContext, executable: Executable, allowed: float
    ) -> list[torch.Tensor]:
        def measure(trial: Mapping[str, str]) -> float:
            outputs, _ = self.moves.run(context, executable, trial)
            return self.verdict.measure(outputs, self.expected.tensors())

        chosen = selection.Trials(executable, measure, allowed).choose()
        self.moves.add(context, {k: v for k, v in chosen.items() if k not in self.moves.forms})
        outputs, _ = self.moves.run(context, executable, {})
        self.lossy = getattr(executable, "lossy", ())
        return outputs

    def _may_skip_check(self, context: CallContext, executable: Executable) -> bool:
        """Whether it has passed a check and bounds its error, and another check would not fit."""
        has_moved = bool(self.moves.forms) and self.verdict.error is not None
        if not (is_movable(executable) and (has_moved or self.verdict.knows(executable))):
            return False
        try:
            admission.require_to_check(context, executable, may_spill=False)
        except AccelError:
            return True
        return False
