"""Refusing a call that cannot fit in memory, where the system would end the process instead."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from accel.errors import AccelError, UnsupportedError
from accel.jobs import Job
from accel.protocol import Executable

GIB = 2**30
# Asking the system takes longer than a small call does.
_ALWAYS_FITS = GIB // 2
# Fusion never saves more than this, so a call past it is refused before its build.
_MOST_SAVED = 4
_HALVES = ("encoder", "decoder")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_before_build(job: Job) -> None:
    _require(job, job.capture.peak_bytes // _MOST_SAVED)


def require_to_run(job: Job, executable: Executable, checking: bool) -> None:
    eager = job.capture.peak_bytes
    reference = eager * (2 if job.halves else 1) if checking else 0
    _require(job, max(getattr(executable, "working_bytes", eager), reference))


def free_bytes() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # With no limit it is missing, or says "max".
        free = min(free, int(_CONTAINER_LIMIT.read_text(encoding="ascii")))
    return free + psutil.swap_memory().free


def _require(job: Job, needed: int) -> None:
    # A GPU that runs out of memory raises an error of its own.
    if needed <= _ALWAYS_FITS or job.device.type != "cpu" or needed <= (free := free_bytes()):
        return
    if job.capture.peak_bytes <= free:
        raise UnsupportedError("there is too little free memory to check or run its build")
    tiling = (
        "Call `pipe.vae.enable_tiling()`, or use"
        if job.name.removeprefix("vae.") in _HALVES
        else "Use"
    )
    raise AccelError(
        f"{job.description} needs about {job.capture.peak_bytes / GIB:.1f} GiB of memory, and "
        f"{free / GIB:.1f} GiB is free. {tiling} a smaller size or batch."
    )
