"""Timing one call, with or without `torch.profiler`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.profiler import ProfilerActivity

from accel.support.timing import Clock, timed
from accel.tools.profiling.marks import Marks

_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "6"


@dataclass(frozen=True)
class Recording:
    seconds: float
    results: Any  # Kineto's own. `profile.events()` takes far longer than the call that it lists.


def record(call: Callable[[], object], marks: Marks, device: torch.device) -> Recording:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with (
        _quietly(),
        marks.for_one_run(),
        torch.profiler.profile(activities=activities, record_shapes=True) as profiler,
    ):
        torch.ones(1, device=device).add(1)  # The first event pays for the profiler's buffers.
        Clock(device).wait()
        with _RecordFunctionFast(marks.whole):
            _, seconds = timed(call, device)
    assert profiler.profiler is not None
    return Recording(seconds, profiler.profiler.kineto_results)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Kineto logs each start and stop, unless this variable says otherwise at its first."""
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, _SILENT)
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_LOG_LEVEL]
