"""Builds candidates, and turns their measurements into records."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from accel.errors import AccelError, summarise

from ..records import Choice, Record
from ..sites import Site
from .child import ChildError
from .clock import Clock
from .history import MARGIN, History
from .interface import Platform, Trial
from .machines import Machines
from .measure import Effort, Measurement

Item = TypeVar("Item")
Result = TypeVar("Result")

TRIAL, VERDICT = Effort(samples=3, seconds=0.02), Effort(samples=9, seconds=0.1)
MAX_BUILDERS = 16
# A measurement may take this long, plus so many of the default kernel's runs.
TIMEOUT_SECONDS, TIMEOUT_RUNS = 120, 200


def _each(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Result]:
    """Results as they finish. Ctrl-C does not wait for the rest."""
    pool = ThreadPoolExecutor(threads)
    try:
        for future in as_completed([pool.submit(function, item) for item in items]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _ratios(measurement: Measurement) -> list[float]:
    return sorted(ours / default for default, ours in zip(*measurement.times, strict=True))


class Bench:
    def __init__(self, platform: Platform, machines: Machines, clock: Clock, folder: Path) -> None:
        self._platform, self._machines, self._clock = platform, machines, clock
        self._folder = folder
        self._builders = min(len(os.sched_getaffinity(0)), MAX_BUILDERS)
        self._defaults: dict[Site, Trial] = {}

    def time_default(self, history: History) -> float:
        site = history.site
        trials = [self._default(site)]
        with self._clock.phase("measuring"):
            measurement = self._compare(history, site, trials, TRIAL)
        if measurement.error:
            raise AccelError(
                f"The default kernel for {site.label} does not run on the "
                f"{measurement.machine['address']} machine: {measurement.error}"
            )
        return statistics.median(measurement.times[0])

    def trials(self, history: History, choices: Sequence[Choice]) -> Iterator[Record]:
        """Yield each record as soon as it is measured. Nothing is built while anything is timed."""
        site, machines = history.site, self._machines.count()
        default, batch = self._default(site), max(2 * self._builders, machines)

        def measure(built: tuple[Choice, Trial | str]) -> Record | None:
            choice, trial = built
            if isinstance(trial, str):
                return Record(site.task, choice, error=trial)
            if self._clock.expired:
                return None
            return _record(site, choice, self._compare(history, site, [default, trial], TRIAL))

        for start in range(0, len(choices), batch):
            if self._clock.expired:
                return
            with self._clock.phase("building"):
                some = choices[start : start + batch]
                built = list(_each(lambda c: (c, self._build(site, c)), some, self._builders))
            with self._clock.phase("measuring"):
                yield from filter(None, _each(measure, built, machines))

    def verdict(self, history: History, choice: Choice) -> Record:
        """Measure again, for longer and in every fused operator that has the task.

        The best of many short trials is often only the luckiest.
        """
        seconds = default_seconds = pessimistic = 0.0
        for site, calls in history.sites.items():
            default = self._default(site)
            with self._clock.phase("building"):
                trial = self._build(site, choice)
            if isinstance(trial, str):
                return Record(site.task, choice, error=trial)
            with self._clock.phase("confirming"):
                measurement = self._compare(history, site, [default, trial], VERDICT)
            record = _record(site, choice, measurement)
            if not record.default_seconds:
                return record
            ratios, share = _ratios(measurement), record.default_seconds * calls / history.calls
            default_seconds += share
            seconds += share * record.ratio
            pessimistic += share * ratios[3 * len(ratios) // 4]
        use = seconds <= MARGIN * default_seconds and pessimistic < default_seconds
        return replace(record, seconds=seconds, default_seconds=default_seconds, use=use)

    def _default(self, site: Site) -> Trial:
        if site not in self._defaults:
            with self._clock.phase("building"):
                self._defaults[site] = self._platform.trial(site, None, self._folder)
        return self._defaults[site]

    def _build(self, site: Site, choice: Choice) -> Trial | str:
        try:
            return self._platform.trial(site, choice, self._folder)
        except (AccelError, OSError):
            raise
        except Exception as error:
            return f"build failed: {error if isinstance(error, ChildError) else summarise(error)}"

    def _compare(
        self, history: History, site: Site, trials: Sequence[Trial], effort: Effort
    ) -> Measurement:
        timeout = TIMEOUT_SECONDS + TIMEOUT_RUNS * (history.seconds or 1)
        return self._machines.compare(trials, site.tolerance, effort, timeout)


def _record(site: Site, choice: Choice, measurement: Measurement) -> Record:
    if measurement.error:
        return Record(site.task, choice, error=measurement.error, machine=measurement.machine)
    defaults, candidates = measurement.times
    # Load on the machine can make either ratio too low, but seldom both.
    ratio = max(statistics.median(_ratios(measurement)), min(candidates) / min(defaults))
    default = statistics.median(defaults)
    return Record(site.task, choice, default * ratio, default, machine=measurement.machine)
