"""Keeps backend="auto" from being slower than eager, by timing both when a build is first used.

The outcome is stored, so that every later call and process computes in the same way.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

import torch

from accel import machine
from accel.jobs import Job
from accel.protocol import Compiler, Item
from accel.recent import Recent
from accel.timing import timed

# Eager wins only if the build's best time is over both margins together.
MARGIN, MARGIN_SECONDS = 0.15, 100e-6
# A call that takes longer is never run eagerly just to time it.
LONG_SECONDS = 1.0
_EAGER_RUNS, _EAGER_SECONDS = 3, 0.3
# A build that seems to lose gets this many more runs, and this long, to outlast a busy moment.
_RETRIES, _PATIENCE_SECONDS = 2, 1.0
_KIND = "races"


class Race:
    """One build against eager. `eager_wins` is None until some process has found out."""

    def __init__(self, job: Job, contestants: object) -> None:
        self._key = [contestants, job.fingerprint]
        self._key_for_any_size = [contestants, job.state.key, repr(job.call.form)]
        self._build_times: list[float] = []
        self.eager_wins: bool | None = job.store.recall(_KIND, self._key)

    def run_build(self, job: Job, run: Callable[[], Item]) -> Item:
        result, seconds = timed(run, job.device)
        self._build_times.append(seconds)
        return result

    def finish(self, job: Job, run: Callable[[], object], check_seconds: float | None) -> None:
        """The build has run once, and eager has too if there was a check."""
        try:
            eager_wins = not _crawls_eagerly(job) and self._decide(job, run, check_seconds)
        except Exception:  # Such as a lack of memory. The call has its result, from the build.
            eager_wins = False
        self.eager_wins = _store(job, self._key, eager_wins)

    def _decide(self, job: Job, run: Callable[[], object], check_seconds: float | None) -> bool:
        known = [] if check_seconds is None else [check_seconds]
        if min(self._build_times + known) < LONG_SECONDS:
            return self._loses(job, run, min(known + _eager_times(job)))
        if check_seconds is None:
            return bool(job.store.recall(_KIND, self._key_for_any_size))
        eager_wins = self._loses(job, run, check_seconds)
        _store(job, self._key_for_any_size, eager_wins)
        return eager_wins

    def _loses(self, job: Job, run: Callable[[], object], eager_seconds: float) -> bool:
        limit = eager_seconds * (1 + MARGIN) + MARGIN_SECONDS
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._build_times[-1] > limit:  # Its first run also prepared the weights.
            if len(self._build_times) > _RETRIES and time.monotonic() > deadline:
                return True
            self.run_build(job, run)
        return False


class Races:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._races: Recent[Race] = Recent(128)

    def of(self, job: Job, compiler: Compiler) -> Race:
        threads = torch.get_num_threads()
        key = job.fingerprint, compiler, threads
        return self._races.fetch(key, self._new, job, compiler, threads)

    def _new(self, job: Job, compiler: Compiler, threads: int) -> Race:
        is_gpu = job.device.type == "cuda"
        hardware = torch.cuda.get_device_name(job.device) if is_gpu else machine.processor()
        return Race(job, [self._backend, compiler.key, torch.__version__, hardware, threads])


def _crawls_eagerly(job: Job) -> bool:
    """PyTorch emulates 16 bits on a processor that lacks them, up to hundreds of times slower."""
    native = {torch.bfloat16: machine.has_bf16, torch.float16: machine.has_fp16}
    return job.device.type == "cpu" and not all(native[dtype]() for dtype in job.halves)


def _eager_times(job: Job) -> list[float]:
    times: list[float] = []
    while len(times) < _EAGER_RUNS and sum(times) < _EAGER_SECONDS:
        times.append(timed(job.run_eagerly, job.device)[1])
    return times


def _store(job: Job, key: object, eager_wins: bool) -> bool:
    """Return what is stored, which another process may have been the first to write."""
    with contextlib.suppress(OSError):  # Then the next process races again.
        return job.store.remember(_KIND, key, lambda: eager_wins, job.description)
    return eager_wins
