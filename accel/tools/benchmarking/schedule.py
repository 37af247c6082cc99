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
from accel.tools.benchmarking.process import Failure, Process
from accel.tools.benchmarking.schema import Method
from accel.tools.benchmarking.stopwatch import Sample
from accel.tools.benchmarking.transfer import SavedModel
from accel.tools.benchmarking.worker import Preparation, Usage

# A compiled model holds its weights, their packed form and, while it is checked, eager's work.
_COPIES_WHEN_COMPILED = 2.5
_PROCESS_BYTES = 2**30


@dataclass
class Measurement:
    """What is measured of one contender on one case."""

    contender: Contender
    preparation: Preparation | None = None
    samples: list[Sample] = field(default_factory=list)
    usage: Usage | None = None
    failure: Failure | None = None


def run(
    saved: SavedModel,
    contenders: Sequence[Contender],
    cases: Sequence[Case],
    method: Method,
    timeout: float,
) -> tuple[dict[str, list[Measurement]], list[str]]:
    """Return each case's measurements, the baseline's first, and notes on how they were run."""
    measurements = {case.label: list(map(Measurement, contenders)) for case in cases}
    rivals = [number for number, each in enumerate(contenders) if number and not each.skipped]
    size = _group_size(saved)
    groups = [rivals[start : start + size] for start in range(0, len(rivals), size)] or [[]]
    steps = len(cases) * (len(rivals) + len(groups)) * (method.repeats + 1)
    with tqdm(total=steps, desc="accel: benchmark", leave=False, delay=1) as bar:
        for group in groups:
            with contextlib.closing(_Group(saved, method, timeout, bar)) as processes:
                for number, case in enumerate(measurements.values()):
                    processes.measure(number, [case[0], *(case[rival] for rival in group)])
            errors = [case[0].failure for case in measurements.values() if _raised_error(case[0])]
            if len(errors) == len(cases) and errors[0]:
                raise AccelError(errors[0].cause)
            # Retry alone any that ran out of memory, which its rivals may have held.
            for rival in group if len(group) > 1 else []:
                if any(_lacked_memory(case[rival]) for case in measurements.values()):
                    groups.append([rival])
                    bar.total += len(cases) * 2 * (method.repeats + 1)
                    for case in measurements.values():
                        case[rival] = Measurement(contenders[rival])
    note = f"To fit in memory, they ran in {len(groups)} groups, each in turns with eager."
    return measurements, [note] if len(groups) > 1 else []


def _group_size(saved: SavedModel) -> int:
    """How many rivals fit in memory beside the baseline."""
    free = memory.free_bytes(with_swap=False)  # Swapping would spoil the times.
    if saved.device.type == "cuda":
        free = torch.cuda.mem_get_info(saved.device)[0]
    free -= saved.weight_bytes + _PROCESS_BYTES
    return max(1, int(free // (saved.weight_bytes * _COPIES_WHEN_COMPILED + _PROCESS_BYTES)))


def _lacked_memory(measurement: Measurement) -> bool:
    return measurement.failure is not None and measurement.failure.status == "out of memory"


def _raised_error(baseline: Measurement) -> bool:
    """Whether the model itself raised an error, which is then the example's fault."""
    return baseline.failure is not None and not baseline.failure.ended


class _Group:
    """The processes of the contenders that take turns. Only one of them works at a time."""

    def __init__(self, saved: SavedModel, method: Method, timeout: float, bar: tqdm) -> None:
        self._saved, self._method, self._timeout, self._bar = saved, method, timeout, bar
        self._processes: dict[str, Process] = {}
        self._unloadable: dict[str, Failure] = {}

    def measure(self, case: int, measurements: list[Measurement]) -> None:
        for measurement in measurements:
            with self._step(measurement, "building and warming up"):
                if measurement is not measurements[0] and _raised_error(measurements[0]):
                    raise Failure("skipped", "eager fails on this call")
                if not measurement.failure:
                    preparation = self._process(measurement).ask("prepare", case)
                    measurement.preparation = measurement.preparation or preparation
        for repeat in range(self._method.repeats):
            first = repeat % len(measurements)
            for measurement in measurements[first:] + measurements[:first]:
                with self._step(measurement, "timing"):
                    if not measurement.failure:
                        measurement.samples += self._process(measurement).ask("turn")
                    if not measurement.failure and repeat == self._method.repeats - 1:
                        measurement.usage = self._process(measurement).ask("usage")

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()

    def _process(self, measurement: Measurement) -> Process:
        name = measurement.contender.name
        if name in self._unloadable:
            raise self._unloadable[name]
        if name not in self._processes:
            self._processes[name] = process = Process(self._saved.descriptor, self._timeout)
            try:
                process.ask("load", self._saved, measurement.contender, self._method)
            except Failure as failure:
                self._unloadable[name] = failure
                raise
        return self._processes[name]

    @contextlib.contextmanager
    def _step(self, measurement: Measurement, activity: str) -> Iterator[None]:
        name = measurement.contender.name
        self._bar.set_postfix_str(f"{name}: {activity}", refresh=False)
        self._bar.update(0)
        try:
            yield
        except Failure as failure:
            measurement.failure = failure
            if (failure.ended or name in self._unloadable) and name in self._processes:
                self._processes.pop(name).close()
        self._bar.update()
