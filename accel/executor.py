"""Runs a captured call on its build: at the chosen precision or, if that is off, a higher one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from accel import check, room
from accel.builds import Builds
from accel.capture.call import forward
from accel.choices import Choices
from accel.errors import AccelError, UnsupportedError, summarise
from accel.jobs import Job
from accel.moves import Moves, MovesByCheckpoint, is_movable
from accel.outline import Outline, is_flat, outline
from accel.protocol import Compiler, Executable, Precision
from accel.race import Races
from accel.records import Record

_RISING: tuple[Precision, ...] = ("int8", "auto", "fp32")


class Executor:
    def __init__(self, choices: Choices, builds: Builds, record: Record) -> None:
        self._choices, self._builds, self._record = choices, builds, record
        self._precisions = _RISING[_RISING.index(choices.precision) :]
        self._verdicts = check.Verdicts(choices.backend_name, choices.precision)
        self._moves = MovesByCheckpoint(choices.backend_name)
        may_yield = choices.is_automatic and not choices.strict
        self._races = Races(choices.backend_name) if may_yield else None
        self._compilers: dict[tuple[torch.device, Precision], Compiler] = {}
        self.missing_hardware: str | None  # For the device that the component was last seen on.
        self.key = self.compiler(choices.device, choices.precision).key

    def compiler(self, device: torch.device, precision: Precision) -> Compiler:
        compiler = self._compilers.get((device, precision))
        if compiler is None:
            compiler = self._choices.compiler(device, precision)
            self._compilers[device, precision] = compiler
        self.missing_hardware = compiler.missing_hardware
        return compiler

    def outputs(self, job: Job, rehearsing: bool) -> list[torch.Tensor]:
        try:
            return self._outputs(job, rehearsing)
        except UnsupportedError:  # The cause may be the size, as when an arena cannot be mapped.
            room.require_to_fall_back(job)
            raise

    def _outputs(self, job: Job, rehearsing: bool) -> list[torch.Tensor]:
        expected, inputs = check.Expected(job), outline(job.call.tensors)
        for precision in self._precisions:
            try:
                compiler = self.compiler(job.device, precision)
            except AccelError as error:  # The model has moved since it was compiled.
                raise UnsupportedError(str(error)) from error
            if compiler.missing_hardware:
                if not rehearsing:
                    raise UnsupportedError(f"it needs {compiler.missing_hardware}")
                self._builds.build_ahead(job, compiler)
                return job.capture.blank_outputs(job.device)
            verdict = self._verdicts.of(job, compiler)
            if (failure := verdict.failure_for(inputs)) is None:
                moves = self._moves.of(job, compiler, is_flat(inputs))
                outputs = self._try_build(job, compiler, _Attempt(verdict, moves, inputs, expected))
                failure = None if outputs is not None else verdict.failure_for(inputs)
                self._record.precision, self._record.moved = precision, moves.forms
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
        self, job: Job, compiler: Compiler, attempt: _Attempt
    ) -> list[torch.Tensor] | None:
        expected = attempt.expected
        # A step of a language model has no eager counterpart.
        race = self._races.of(job, compiler) if self._races and job.call.entry is forward else None
        if not (race and race.eager_wins):
            room.require_before_build(job)
            executable = self._builds.find_build(job, compiler)
            attempt.moves.apply(job, executable)
            self._record.library_share = executable.library_share
            run = functools.partial(attempt.moves.run, job, executable)
            if race is None or race.eager_wins is False:
                return attempt.checked(run, job, executable)
            timed_run = functools.partial(race.run_build, job, run)
            outputs = attempt.checked(timed_run, job, executable)
            if outputs is not None:
                race.finish(job, run, expected.seconds)
            if not race.eager_wins:
                return outputs
            self._builds.unload(compiler, job.fingerprint)
        name = self._choices.backend_name
        raise UnsupportedError(
            f'PyTorch is faster than its {name} build; backend="{name}" would use that anyway'
        )


@dataclass
class _Attempt:
    """One call at one precision."""

    verdict: check.Verdict
    moves: Moves
    inputs: Outline
    expected: check.Expected

    def checked(
        self,
        run: Callable[[], tuple[list[torch.Tensor], bool]],
        job: Job,
        executable: Executable,
    ) -> list[torch.Tensor] | None:
        """None if the result is off."""
        verdict, expected, forms = self.verdict, self.expected, self.moves.forms
        trusted = verdict.covers(executable, self.inputs)
        if not trusted:
            if verdict.failure_for(self.inputs) is not None:  # Another process has just found it.
                return None
            trusted = self._rests_on_its_bound(job, executable)
        (room.require_to_run if trusted else room.require_to_check)(job, executable)
        try:
            if not trusted:
                expected.tensors()  # First, so that its memory is free before the build's is used.
            outputs, in_doubt = run()
            if trusted:
                # What has drowned one layer may have harmed those before it too.
                trusted = self.moves.forms is forms or self._rests_on_its_bound(job, executable)
                if trusted and not in_doubt and verdict.looks_sound(outputs):
                    return outputs
                room.require_to_check(job, executable)
            error = check.relative_error(outputs, expected.tensors())
        except room.NoRoomError:
            raise
        except Exception as fault:
            raise UnsupportedError(f"running it failed ({summarise(fault)})") from fault
        if not check.is_finite(expected.tensors()) and error > verdict.allowed:
            # The model itself gives NaN here, which says nothing about the build.
            raise UnsupportedError("its result is not finite even in eager fp32")
        verdict.has_infinities |= any(tensor.isinf().any() for tensor in expected.tensors())
        # One overflow does not condemn a checked build, and zeros alone do not pass one.
        if not trusted and (error > verdict.allowed or not check.is_blank(outputs)):
            verdict.add(job, executable, self.inputs, error)
        return outputs if error <= verdict.allowed else None

    def _rests_on_its_bound(self, job: Job, executable: Executable) -> bool:
        """A checked build that bounds its own error goes on where a second check has no room."""
        has_moved = bool(self.moves.forms) and self.verdict.error is not None
        if not (is_movable(executable) and (has_moved or self.verdict.knows(executable))):
            return False
        try:
            room.require_to_check(job, executable)
        except AccelError:
            return True
        return False
