"""A contender's own process: its memory is counted apart, and its crash is only a row."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from accel.dispatch.admission import InsufficientMemoryError
from accel.errors import AccelError, is_out_of_memory, summarise
from accel.tools.benchmarking.schema import Status

# `multiprocessing` would run the user's script again, and a fork is unsafe after OpenMP or CUDA.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from accel.tools.benchmarking.process import serve; serve(int(sys.argv[1]))"
)
_LONGEST_POLL = 2e6  # The system counts milliseconds in 32 bits.


class Failure(Exception):
    def __init__(self, status: Status, cause: str, ended: bool = False) -> None:
        super().__init__(status, cause, ended)
        self.status, self.cause, self.ended = status, cause, ended


class Process:
    """Calls the methods of a `Worker` in a new process."""

    def __init__(self, inherited: int, timeout: float) -> None:
        self._timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(theirs.fileno(), inherited),
            )

    def ask(self, method: str, *arguments: object) -> Any:
        """Return what the method returns, or raise a `Failure`."""
        log_offset = self._log.tell()
        try:
            self._connection.send_bytes(cloudpickle.dumps((method, arguments)))
            if not self._connection.poll(min(self._timeout, _LONGEST_POLL)):
                cause = (
                    f"it was stopped after {self._timeout:g} s; raise the timeout to wait longer"
                )
                raise Failure("failed", cause, ended=True)
            answer = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._cause_of_exit(log_offset) from None
        if isinstance(answer, Failure):
            raise answer
        return answer

    def close(self) -> None:
        if self._child.poll() is None:
            _kill_compilers(self._child.pid)
        self._child.kill()
        self._child.wait()
        self._connection.close()
        self._log.close()

    def _cause_of_exit(self, log_offset: int) -> Failure:
        status = self._child.wait()
        if status == -signal.SIGKILL:
            cause = "its process was killed, as the system does when memory runs out"
            return Failure("out of memory", cause, ended=True)
        self._log.seek(log_offset)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        cause = ": ".join([f"its process crashed ({how})", *(line[:300] for line in last)])
        return Failure("failed", cause, ended=True)


def serve(descriptor: int) -> None:
    from accel.tools.benchmarking.worker import Worker

    threading.Thread(target=_end_with_the_caller, args=[descriptor], daemon=True).start()
    with contextlib.suppress(OSError):  # If memory runs out, Linux must spare the user's process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection, worker = Connection(descriptor), Worker()
    while True:
        request = connection.recv_bytes()
        try:
            method, arguments = pickle.loads(request)
            answer = getattr(worker, method)(*arguments)
        except Exception as error:
            answer = _failure(error)
        connection.send_bytes(pickle.dumps(answer))


def _end_with_the_caller(descriptor: int) -> None:
    """A caller that is killed, as a notebook's is on a restart, has no chance to `close`."""
    watch = select.poll()
    watch.register(descriptor, select.POLLHUP)
    watch.poll()
    _kill_compilers(os.getpid())
    os._exit(1)


def _kill_compilers(parent: int) -> None:
    with contextlib.suppress(psutil.Error):
        for each in psutil.Process(parent).children(recursive=True):
            with contextlib.suppress(psutil.Error):  # It may have ended since.
                each.kill()


def _failure(error: Exception) -> Failure:
    cause = str(error) if isinstance(error, AccelError) else summarise(error)
    if isinstance(error, InsufficientMemoryError):
        return Failure("out of memory", cause)
    if is_out_of_memory(error):  # A new process is the only sure way to get it all back.
        return Failure("out of memory", summarise(error.__cause__ or error), ended=True)
    return Failure("failed", cause)
