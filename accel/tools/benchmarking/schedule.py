"""Gives the contenders their turns, so that a drift in the machine's speed hits all alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from tqdm.auto import tqdm

from accel.errors import AccelError
from accel.support import memory
from accel.tools.benchmarking.cases import Case
from accel.tools.benchmarking.contenders import Contender
from accel.tools.benchmarking.parcel import Parcel
from accel.tools.benchmarking.process import Failure, Process
from accel.tools.benchmarking.results import Method
from accel.tools.benchmarking.stopwatch import Sample
from accel.tools.benchmarking.subject import Footprint, Preparation

# A compiled model holds its weights, their packed form and, while it is checked, eager's work.
_COPIES_WHEN_COMPILED = 2.5
_PROCESS_BYTES = 2**30


@dataclass
class Trial:
    """All that is learnt about one contender on one case."""

    contender: Contender
    preparation: Preparation | None = None
    samples: list[Sample] = field(default_factory=list)
    footprint: Footprint | None = None
    failure: Failure | None = None


def run(
    parcel: Parcel,
    contenders: Sequence[Contender],
    cases: Sequence[Case],
    method: Method,
    timeout: float,
) -> tuple[dict[str, list[Trial]], list[str]]:
    """Return each case's trials, the baseline's first, and notes on how they were run."""
    trials = {case.label: list(map(Trial, contenders)) for case in cases}
    rivals = [number for number, each in enumerate(contenders) if number and not each.skipped]
    size = _group_size(parcel)
    groups = [rivals[start : start + size] for start in range(0, len(rivals), size)] or [[]]
    steps = len(cases) * (len(rivals) + len(groups)) * (method.repeats + 1)
    with tqdm(total=steps, desc="accel: benchmark", leave=False, delay=1) as bar:
        for group in groups:
            with contextlib.closing(_Heat(parcel, method, timeout, bar)) as heat:
                for number, case in enumerate(trials.values()):
                    heat.measure(number, [case[0], *(case[rival] for rival in group)])
            refusals = [case[0].failure for case in trials.values() if _is_refused(case[0])]
            if len(refusals) == len(cases) and refusals[0]:
                raise AccelError(refusals[0].cause)
            # The memory that it lacked may have been a rival's.
            for rival in group if len(group) > 1 else []:
                if any(_lacked_memory(case[rival]) for case in trials.values()):
                    groups.append([rival])
                    bar.total += len(cases) * 2 * (method.repeats + 1)
                    for case in trials.values():
                        case[rival] = Trial(contenders[rival])
    note = f"For want of memory, they ran in {len(groups)} groups, each in turns with eager."
    return trials, [note] if len(groups) > 1 else []


def _group_size(parcel: Parcel) -> int:
    """How many rivals fit in memory beside the baseline."""
    free = memory.free_bytes(with_swap=False)  # Swapping would spoil the times.
    if parcel.device.type == "cuda":
        free = torch.cuda.mem_get_info(parcel.device)[0]
    free -= parcel.weight_bytes + _PROCESS_BYTES
    return max(1, int(free // (parcel.weight_bytes * _COPIES_WHEN_COMPILED + _PROCESS_BYTES)))


def _lacked_memory(trial: Trial) -> bool:
    return trial.failure is not None and trial.failure.status == "out of memory"


def _is_refused(baseline: Trial) -> bool:
    """Whether the model itself raised an error, which is then the example's fault."""
    return baseline.failure is not None and not baseline.failure.ended


class _Heat:
    """The processes of the contenders that take turns. Only one of them works at a time."""

    def __init__(self, parcel: Parcel, method: Method, timeout: float, bar: tqdm) -> None:
        self._parcel, self._method, self._timeout, self._bar = parcel, method, timeout, bar
        self._processes: dict[str, Process] = {}
        self._unloadable: dict[str, Failure] = {}

    def measure(self, case: int, trials: list[Trial]) -> None:
        for trial in trials:
            with self._step(trial, "building and warming up"):
                if trial is not trials[0] and _is_refused(trials[0]):
                    raise Failure("skipped", "eager fails on this call")
                if not trial.failure:
                    preparation = self._process(trial).ask("prepare", case)
                    trial.preparation = trial.preparation or preparation
        for repeat in range(self._method.repeats):
            first = repeat % len(trials)
            for trial in trials[first:] + trials[:first]:
                with self._step(trial, "timing"):
                    if not trial.failure:
                        trial.samples += self._process(trial).ask("turn")
                    if not trial.failure and repeat == self._method.repeats - 1:
                        trial.footprint = self._process(trial).ask("footprint")

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()

    def _process(self, trial: Trial) -> Process:
        name = trial.contender.name
        if name in self._unloadable:
            raise self._unloadable[name]
        if name not in self._processes:
            self._processes[name] = process = Process(self._parcel.descriptor, self._timeout)
            try:
                process.ask("load", self._parcel, trial.contender, self._method)
            except Failure as failure:
                self._unloadable[name] = failure
                raise
        return self._processes[name]

    @contextlib.contextmanager
    def _step(self, trial: Trial, activity: str) -> Iterator[None]:
        name = trial.contender.name
        self._bar.set_postfix_str(f"{name}: {activity}", refresh=False)
        self._bar.update(0)
        try:
            yield
        except Failure as failure:
            trial.failure = failure
            if (failure.ended or name in self._unloadable) and name in self._processes:
                self._processes.pop(name).close()
        self._bar.update()
