"""Calls functions in other processes, since a candidate can crash or hang a compiler or a run."""

import contextlib
import importlib
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tvm.support.popen_pool import PopenWorker

from accel.errors import AccelError, summarise

START_SECONDS = 300
# A process is replaced after this many, since TVM never unloads a library.
MAX_CALLS = 1000


class ChildError(Exception):
    """The function raised an error."""


class LostError(ChildError):
    """A process crashed or hung, or a connection broke."""


class Child(PopenWorker):
    """TVM's worker process, which is replaced when it is lost. We start it, and time it, ourselves.

    TVM's start takes no environment and leaves it open to Ctrl-C, which would look like a
    candidate's crash. Its timeout runs inside the child, and so cannot end one that holds the GIL.
    """

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        super().__init__()
        self._module, self._lock = module, threading.RLock()
        self._environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
        self._closed = False
        self._launch()

    def _launch(self) -> None:
        (read, child_write), (child_read, write) = os.pipe(), os.pipe()
        self._reader, self._writer = os.fdopen(read, "rb"), os.fdopen(write, "wb")
        self._calls, self._ready, self._output = 0, False, tempfile.TemporaryFile()  # noqa: SIM115
        ends = child_read, child_write
        self._proc = subprocess.Popen(
            [sys.executable, "-P", "-m", "tvm.exec.popen_worker", *map(str, ends)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=ends,
            env=self._environment,
            start_new_session=True,
        )
        for end in ends:
            os.close(end)
        self.send(_guarded, (_prepare, self._module, child_read))

    def kill(self, for_good: bool = False) -> None:
        with self._lock:
            self._closed |= for_good
            super().kill()

    def wait_until_ready(self) -> None:
        with self._lock:
            if self._closed:
                raise AccelError("The tuning job has ended.")
            if self._calls >= MAX_CALLS or not self.is_alive():
                self.kill()
                self._launch()
        if not self._ready:
            try:
                self._receive(START_SECONDS)
            except ChildError as error:
                self.kill()
                raise AccelError(f"A tuning process did not start: {error}") from error
            self._ready = True

    def call(self, function: Callable[..., Any], *args: Any, timeout: float) -> Any:
        if self._proc is None:
            self.wait_until_ready()
        with self._lock:
            self._calls += 1
            if not self._closed:  # TVM would start a process of its own.
                self.send(_guarded, (function, *args))
        return self._receive(timeout)

    def _receive(self, timeout: float) -> Any:
        process, poller = self._proc, select.poll()
        poller.register(self._reader, select.POLLIN)
        if not poller.poll(1000 * timeout):
            self.kill()
            raise LostError(f"no answer within {timeout:.0f} s")
        try:
            reply = self.recv()
        except ChildProcessError:
            self._output.seek(0)
            last = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            reply = LostError(f"the process ended with status {process.wait()}. {last[:300]}")
        if isinstance(reply, ChildError):
            raise reply
        return reply


class Children:
    """As many processes as there are threads that want one at once."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._module, self._environment = module, environment or {}
        self._all: list[Child] = []
        self._idle: list[Child] = []
        self._lock, self._closed = threading.RLock(), False

    def start_one(self) -> None:
        """Let a process import the module while the caller does something else."""
        with self._lock:
            if self._closed:
                raise AccelError("The tuning job has ended.")
            self._all.append(Child(self._module, self._environment))
            self._idle.append(self._all[-1])

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Child]:
        with self._lock:
            if not self._idle:
                self.start_one()
            child = self._idle.pop()
        try:
            child.wait_until_ready()
            yield child
        finally:
            self._idle.append(child)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for child in self._all:
            child.kill(for_good=True)


def _guarded(function: Callable[..., Any], *args: Any) -> Any:
    """Return any error in one line, where TVM would send its whole traceback."""
    try:
        return function(*args)
    except Exception as error:
        return (LostError if isinstance(error, ConnectionError) else ChildError)(summarise(error))


def _prepare(module: str, requests: int) -> None:
    def exit_with_parent() -> None:
        """Even in the middle of a call. With no events named, `poll` waits for a hang-up."""
        poller = select.poll()
        poller.register(requests, 0)
        poller.poll()
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    importlib.import_module(module)
