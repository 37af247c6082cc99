"""Where trials are measured: on this machine, or on whichever worker a tracker has free."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence

import torch

from accel.errors import AccelError

from . import measure
from .child import Child, ChildError, Children, LostError
from .interface import Machine, Platform, Trial
from .measure import Effort, Measurement
from .tracker import Tracker

# A trial that is lost twice is taken to be the cause.
ATTEMPTS = 2
CONNECT_SECONDS = 30
# How long a job outlives its last worker, in case one is restarting.
PATIENCE_SECONDS = 60


class OutOfTimeError(Exception):
    """The job's time ran out while it waited for a worker."""


class Machines:
    def __init__(self, platform: Platform, tracker: Tracker | None, deadline: float) -> None:
        self._platform, self._tracker, self._deadline = platform, tracker, deadline
        self._closed = threading.Event()
        # As a build runs: on PyTorch's count of threads, unpinned, and in huge pages.
        environment = {
            "TVM_NUM_THREADS": str(min(torch.get_num_threads(), len(os.sched_getaffinity(0)))),
            "TVM_BIND_THREADS": "0",
            "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        }
        self._children = Children(measure.__name__, environment)
        for _ in range(self.count()):
            self._children.start_one()

    def close(self) -> None:
        self._closed.set()
        self._children.close()

    def count(self) -> int:
        """How many trials can run at once."""
        return max(self._tracker.workers(), 1) if self._tracker else 1

    def compare(
        self, trials: Sequence[Trial], tolerance: float, effort: Effort, timeout: float
    ) -> Measurement:
        with self._children.borrow() as child:
            for _ in range(ATTEMPTS):
                machine = self._connect(child, timeout)
                try:
                    return child.call(measure.compare, trials, tolerance, effort, timeout=timeout)
                except ChildError as error:
                    failure = error
                if not isinstance(failure, LostError):
                    if not self._tracker:  # After a GPU fault, the process cannot use the GPU.
                        child.kill()
                    break
        return Measurement(machine, error=str(failure))

    def _connect(self, child: Child, seconds: float) -> Machine:
        if self._tracker:
            machine = self._connect_to_worker(child, self._tracker, seconds)
        else:
            try:
                machine = self._open(child, None, seconds)
            except ChildError as error:
                raise AccelError(f"Cannot measure on this machine: {error}") from error
        if refusal := self._platform.hardware.refusal(machine["address"], machine["model"]):
            raise AccelError(refusal)
        return machine

    def _open(self, child: Child, server: object, seconds: float) -> Machine:
        device = self._platform.device
        return child.call(measure.connect, server, device, seconds, timeout=CONNECT_SECONDS)

    def _connect_to_worker(self, child: Child, tracker: Tracker, seconds: float) -> Machine:
        last_seen, cause = time.monotonic(), "none is left"
        while not self._closed.is_set():
            child.wait_until_ready()  # First, or the lease would expire while a process starts.
            try:
                if server := tracker.lease():
                    return self._open(child, server, seconds)
                if tracker.workers():  # They are only busy.
                    last_seen = time.monotonic()
            except (OSError, ChildError) as error:
                cause = str(error)
                self._closed.wait(0.5)
            if time.monotonic() > self._deadline:
                raise OutOfTimeError
            if time.monotonic() > last_seen + PATIENCE_SECONDS:
                break
        raise AccelError(
            f"Cannot reach a worker of the tracker {tracker} ({cause}). Finished trials are "
            "kept: start the workers again, and run the same job to resume."
        )
