"""Clocks, the statistics of repeated runs, and peak memory."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
_CPU = torch.device("cpu")


class Clock:
    """The wall clock or, on a GPU, CUDA events, which time queued work without stalling it."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or _CPU

    def mark(self) -> Any:
        if self._device.type != "cuda":
            self.wait()
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def between(self, start: Any, end: Any) -> float:
        if self._device.type != "cuda":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


def timed(call: Callable[[], Result], device: torch.device | None = None) -> tuple[Result, float]:
    """Return the call's result, and the seconds until the device has finished it."""
    clock = Clock(device)
    clock.wait()
    start = clock.mark()
    result = call()
    return result, clock.between(start, clock.mark())


@dataclass(frozen=True)
class Times:
    """Repeated measurements, in seconds."""

    median: float
    iqr: float
    samples: list[float]

    @classmethod
    def of(cls, seconds: Iterable[float]) -> Times:
        from torch.utils.benchmark import Measurement, TaskSpec

        measurement = Measurement(1, list(seconds), TaskSpec(stmt="", setup=""))
        return cls(measurement.median, measurement.iqr, measurement.times)


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 99.95:
        return f"{seconds:.0f} s"
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms")
    if seconds < 0.9995e-3:
        scale, unit = 1e6, "us"
    return f"{f'{seconds * scale:#.3g}'.rstrip('.')} {unit}"


def peak_bytes(device: torch.device = _CPU) -> int:
    """The most that this process has had resident or, on a GPU, that PyTorch has allocated."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):
        # Unlike `ru_maxrss`, this can be reset, and is not inherited from the parent process.
        if found := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024

    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def reset_peak(device: torch.device = _CPU) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with contextlib.suppress(OSError):  # Only Linux can.
        Path("/proc/self/clear_refs").write_text("5")
