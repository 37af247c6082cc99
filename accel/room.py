"""Refusing a call that cannot fit in memory, where the system would end the process instead."""

from __future__ import annotations

import math

from accel import memory
from accel.errors import AccelError, UnsupportedError
from accel.jobs import Job
from accel.memory import GIB
from accel.protocol import Executable

# Fusion never saves more than this, so a call past it is refused before its build.
_MOST_SAVED = 4
# Python's variables keep tensors after their last use in the graph.
_EAGER_MARGIN = 1.125
# The reference's results are kept, and comparing may copy both them and the build's.
_COMPARED_COPIES = 3
_HALVES = ("encoder", "decoder")


class NoRoomError(AccelError):
    """Eager has no room for the call either."""


def require_before_build(job: Job) -> None:
    _require(job, job.capture.peak_bytes // _MOST_SAVED)


def require_to_run(job: Job, executable: Executable) -> None:
    _require(job, _working_bytes(job, executable))


def require_to_check(job: Job, executable: Executable) -> None:
    """The reference runs before the build or after it, so only the larger of the two counts."""
    reference = _eager_bytes(job)
    if job.halves:  # It widens all values, and one layer's weights at a time.
        largest = max((weight.nbytes for weight in job.state.snapshot.weights), default=0)
        reference = 2 * (reference + largest)
    results = 4 * sum(math.prod(shape) for shape, _ in job.capture.outputs)
    _require(job, max(reference, _working_bytes(job, executable) + _COMPARED_COPIES * results))


def require_to_fall_back(job: Job) -> None:
    _require(job, _eager_bytes(job))


def _eager_bytes(job: Job) -> int:
    return int(job.capture.peak_bytes * _EAGER_MARGIN)


def _working_bytes(job: Job, executable: Executable) -> int:
    return getattr(executable, "working_bytes", None) or _eager_bytes(job)


def _require(job: Job, needed: int) -> None:
    # A GPU that runs out of memory raises an error of its own.
    if needed <= memory.ALWAYS_FITS or job.device.type != "cpu":
        return
    if needed <= (free := memory.free_bytes()):
        return
    if (eager := _eager_bytes(job)) <= free:
        raise UnsupportedError("there is too little free memory to check or run its build")
    tiling = (
        "Call `pipe.vae.enable_tiling()`, or use"
        if job.name.removeprefix("vae.") in _HALVES
        else "Use"
    )
    raise NoRoomError(
        f"{job.description} needs about {eager / GIB:.1f} GiB of memory, and "
        f"{free / GIB:.1f} GiB is free. {tiling} a smaller size or batch."
    )
