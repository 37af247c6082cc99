"""Keeps backend="auto" from being slower than eager, by timing both when a build is first used.

The verdict is stored, so that later calls and processes compute in the same way. Only a clear win
for the build is kept for good.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from accel import machine
from accel.dispatch.contexts import CallContext
from accel.protocol import Compiler, Item
from accel.support.lru import LruCache
from accel.support.timing import timed

# Eager wins only if the build's best time is over both margins together.
MARGIN, MARGIN_SECONDS = 0.15, 100e-6
# For a longer call the check's run gives eager's time, unless the build may be losing.
LONG_SECONDS = 1.0
# Eager may take that long for this much work, however quick the build is.
LONG_FLOPS = 10**11
# The check's run is cold, so a long call's build must take less than this share of it.
_CLEAR_LEAD = 0.75
# The two take turns. A turn has several short runs, since its first starts with cold caches.
_TURN_RUNS, _TURN_SECONDS = 3, 0.1
# A build loses only after this many turns, and this long, to outlast a busy moment.
_TURNS, _PATIENCE_SECONDS = 2, 1.0
# A verdict that expires lasts four times longer each time that it is confirmed.
_FIRST_SECONDS, _GROWTH, _MOST_SECONDS = 15 * 60, 4, 7 * 24 * 3600
_KIND = "races"


class _Result(NamedTuple):
    eager_wins: bool
    time: float
    lifetime: float | None  # None is for good.

    @property
    def has_expired(self) -> bool:
        # The clock may have been set back, or the work folder may come from another machine.
        return self.lifetime is not None and abs(time.time() - self.time) > self.lifetime


class _Turn(NamedTuple):
    runs: int
    best: float
    alone: float  # `best`, less the time spent waiting for a core.


class Race:
    """One build against eager. `eager_wins` is None while that has to be found out."""

    def __init__(self, context: CallContext, contestants: object) -> None:
        self._key = [_Result._fields, contestants, _course(context)]
        form = repr(context.call.form)
        self._key_for_any_size = [_Result._fields, contestants, context.state.key, form]
        self._verdict: _Result | None = None
        self._first_seconds = 0.0
        self.eager_wins: bool | None = None

    def refresh(self, context: CallContext) -> None:
        if self._verdict is None or self._verdict.has_expired:
            self._verdict = verdict = _recall(context, self._key) or self._verdict
            self.eager_wins = None if verdict is None or verdict.has_expired else verdict.eager_wins

    def run_build(self, context: CallContext, run: Callable[[], Item]) -> Item:
        result, self._first_seconds = timed(run, context.device)
        return result

    def finish(
        self, context: CallContext, run: Callable[[], object], check_seconds: float | None
    ) -> None:
        """The build has run once, and eager has too if there was a check."""
        try:
            verdict = self._decide(context, run, check_seconds)
        except Exception:  # Such as a lack of memory. The call has its result, from the build.
            verdict = self._unclear()
        self._verdict = _store(context, self._key, verdict)
        self.eager_wins = self._verdict.eager_wins

    def _decide(
        self, context: CallContext, run: Callable[[], object], check_seconds: float | None
    ) -> _Result:
        if any(machine.emulates(dtype, context.device) for dtype in context.half_dtypes):
            return _permanent_win()
        is_short = min(self._first_seconds, check_seconds or self._first_seconds) < LONG_SECONDS
        if is_short and context.capture.flops < LONG_FLOPS:
            return self._race(context, run, check_seconds)
        if check_seconds is None and self._verdict is None:  # Eager may not even fit this size.
            other = _recall(context, self._key_for_any_size)
            if other is None or not other.eager_wins:
                return _permanent_win()
            if not other.has_expired:
                return other
        return _store(context, self._key_for_any_size, self._race(context, run, check_seconds))

    def _race(
        self, context: CallContext, run: Callable[[], object], check_seconds: float | None
    ) -> _Result:
        builds: list[_Turn] = []
        eagers: list[_Turn] = []
        best = self._first_seconds  # That run also prepared the weights.
        if check_seconds and not context.half_dtypes:  # The check runs a 16-bit model in fp32.
            eagers.append(_Turn(1, check_seconds, check_seconds))
            if check_seconds >= LONG_SECONDS and best > _CLEAR_LEAD * check_seconds:
                builds.append(_turn(context, run))
                best = min(best, builds[0].best)
            if check_seconds >= LONG_SECONDS and best <= _CLEAR_LEAD * check_seconds:
                return _permanent_win()

        deadline, turns = time.monotonic() + _PATIENCE_SECONDS, 0
        while turns < _TURNS or time.monotonic() < deadline:
            turns += 1
            eagers.append(_turn(context, context.run_eagerly))
            eager = min(eagers, key=lambda turn: turn.best)
            if best > _limit(eager.alone):
                builds.append(_turn(context, run))
                best = min(best, builds[-1].best)
            if best <= _limit(eager.best) and sum(turn.runs for turn in eagers) > 1:
                return _permanent_win() if best <= _limit(eager.alone) else self._unclear()

        # The build gets the benefit of every doubt: its best time, against eager's usual one.
        alone = min(best, statistics.median_low(turn.alone for turn in builds))
        if alone > _limit(statistics.median_high(turn.best for turn in eagers[-turns:])):
            return _expiring(True, self._verdict)
        return self._unclear()

    def _unclear(self) -> _Result:
        return _expiring(False, self._verdict)


class Races:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._races: LruCache[Race] = LruCache(128)

    def of(self, context: CallContext, compiler: Compiler) -> Race:
        threads = torch.get_num_threads()
        key = _course(context), compiler, threads
        race = self._races.fetch(key, self._new, context, compiler, threads)
        race.refresh(context)
        return race

    def _new(self, context: CallContext, compiler: Compiler, threads: int) -> Race:
        hardware = hardware_name(context.device)
        return Race(context, [self._backend, compiler.key, torch.__version__, hardware, threads])


def hardware_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else machine.processor()


def _course(context: CallContext) -> object:
    """The sizes of an open build share a race while their work is within a factor of 4."""
    capture = context.capture
    if not capture.opening:
        return capture.fingerprint
    return capture.opening.fingerprint, capture.flops.bit_length() // 2


def _limit(eager_seconds: float) -> float:
    return eager_seconds * (1 + MARGIN) + MARGIN_SECONDS


def _turn(context: CallContext, run: Callable[[], object]) -> _Turn:
    times: list[float] = []
    before = _seconds_waited()
    while len(times) < _TURN_RUNS and sum(times) < _TURN_SECONDS:
        times.append(timed(run, context.device)[1])
    waited = max(_seconds_waited() - before, 0) / len(times)
    return _Turn(len(times), min(times), max(min(times) - waited, 0))


def _seconds_waited() -> float:
    """How long this process's threads have waited for a core, since some moment."""
    files = list(Path("/proc/self/task").glob("*/schedstat"))
    if not files:  # Only Linux tells. Elsewhere, any time off the processor counts.
        return time.perf_counter() - time.thread_time()
    nanoseconds = 0
    for file in files:
        with contextlib.suppress(OSError):  # The thread has ended.
            nanoseconds += int(file.read_bytes().split()[1])
    return nanoseconds / 1e9


def _permanent_win() -> _Result:
    return _Result(False, time.time(), None)


def _expiring(eager_wins: bool, earlier: _Result | None) -> _Result:
    if earlier and earlier.lifetime and earlier.eager_wins == eager_wins:
        return _Result(eager_wins, time.time(), min(_GROWTH * earlier.lifetime, _MOST_SECONDS))
    return _Result(eager_wins, time.time(), _FIRST_SECONDS)


def _recall(context: CallContext, key: object) -> _Result | None:
    stored = context.store.recall(_KIND, key)
    return stored and _Result(*stored)


def _store(context: CallContext, key: object, verdict: _Result) -> _Result:
    """Return what is stored, which another process may have been the first to write."""
    with contextlib.suppress(OSError):  # Then the next process races again.
        stored = context.store.remember(
            _KIND, key, lambda: verdict, context.description, lambda old: _Result(*old).has_expired
        )
        return _Result(*stored)
    return verdict
