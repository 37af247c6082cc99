"""Makes `os.fork` wait for the calls that are under way.

A child has only the thread that forked. Any other would leave it held locks, half-packed weights,
or PyTorch's classes as a tracer had patched them.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator

from accel.protocol import tracing

_locks: weakref.WeakSet[CallLock] = weakref.WeakSet()
_held: list[CallLock] = []
_forking = threading.RLock()
_OMP_PAUSE_SOFT = 1


class CallLock:
    """Lets the calls of one component take turns."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._building: CallLock | None = None
        with _forking:
            _locks.add(self)

    def __enter__(self) -> None:
        if not self.lock._is_owned():  # type: ignore[attr-defined]
            with _forking:  # Or a busy thread could keep a fork waiting for ever.
                pass
        self.lock.acquire()

    def __exit__(self, *error: object) -> None:
        self.lock.release()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Let other calls by during a build. Builds take turns, and a fork waits for them."""
        self.lock.release()
        try:
            if self.lock._is_owned():  # type: ignore[attr-defined]
                yield
                return
            with _forking:
                self._building = self._building or CallLock()
            with self._building:
                yield
        finally:
            self.__enter__()


def _before_fork() -> None:
    _forking.acquire()
    for each in list(_locks):
        each.lock.acquire()
        _held.append(each)
    tracing.acquire()
    # GNU OpenMP would wait in the child for this thread's pool. Both processes make a new one.
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _after_fork() -> None:
    tracing.release()
    while _held:
        _held.pop().lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
