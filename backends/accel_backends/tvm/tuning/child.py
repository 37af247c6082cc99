"""Calls functions in other processes, since a candidate can crash or hang a compiler or a run.

Requests and replies are lines of JSON on pipes. A child ends as soon as its parent does.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import queue
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accel.errors import AccelError, summarise

START_SECONDS = 300
# TVM never unloads a library, and a process may map only so many.
CALLS_IN_A_LIFE = 1000


class ChildError(Exception):
    """The function raised an error."""


class LostError(ChildError):
    """A process crashed or hung, or a connection broke."""


class Child:
    """One process, which is replaced when it is lost."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._module = module
        self._environment = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._calls, self._ready = 0, False
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # In its own session it misses Ctrl-C, which would look like a candidate's crash.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=self._environment,
            start_new_session=True,
            text=True,
        )

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._process.stdin, self._process.stdout, self._errors):
            with contextlib.suppress(OSError):
                file.close()  # type: ignore[union-attr]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def restart(self) -> None:
        with self._lock:
            self._stop()
            if not self._closed:
                self._start()

    def wait_until_ready(self) -> None:
        if self._calls >= CALLS_IN_A_LIFE or self._process.poll() is not None:
            self.restart()
        if not self._ready:
            try:
                self._receive(START_SECONDS)
            except LostError as error:
                raise AccelError(f"A tuning process did not start: {error}") from error
            self._ready = True

    def call(self, function: Callable[..., Any], *args: Any, timeout: float) -> Any:
        """Call a function of the child's module, with JSON values."""
        if not self._ready:
            self.wait_until_ready()
        self._calls += 1
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([function.__name__, args]), file=self._process.stdin, flush=True)
        reply = self._receive(timeout)
        if "error" in reply:
            raise (LostError if reply["lost"] else ChildError)(reply["error"])
        return reply["result"]

    def _receive(self, timeout: float) -> Any:
        assert self._process.stdout
        poller = select.poll()
        poller.register(self._process.stdout, select.POLLIN)
        if not poller.poll(1000 * timeout):
            cause = f"no answer within {timeout:.0f} s"
        elif (line := self._process.stdout.readline()).endswith("\n"):
            return json.loads(line)
        else:
            status = self._process.wait()
            self._errors.seek(0)
            last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"the process ended with status {status}. {last[:300]}".strip()
        self.restart()
        raise LostError(cause)


class Children:
    """As many processes as there are threads that want one at once."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._module, self._environment = module, environment or {}
        self._all: list[Child] = []
        self._idle: list[Child] = []
        self._lock = threading.Lock()
        self._closed = False

    def start_one(self) -> None:
        """Let a process do its imports while the caller does something else."""
        with self._lock:
            self._add()

    def _add(self) -> None:
        self._all.append(Child(self._module, self._environment))
        self._idle.append(self._all[-1])

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Child]:
        with self._lock:
            if self._closed:
                raise AccelError("The tuning job has ended.")
            if not self._idle:
                self._add()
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
            child.close()


def _serve(module_name: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    module = importlib.import_module(module_name)
    reply: dict[str, Any] = {}
    while True:
        print(json.dumps(reply), file=replies, flush=True)
        name, args = json.loads(requests.get())
        try:
            reply = {"result": getattr(module, name)(*args)}
        except Exception as error:
            reply = {"error": summarise(error), "lost": isinstance(error, ConnectionError)}


if __name__ == "__main__":
    _serve(sys.argv[1])
