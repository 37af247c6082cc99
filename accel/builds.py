"""Finds a call's build: in memory, else in the store, else by tracing and compiling.

A call's key selects a capture, and the capture's graph selects a build. So calls that differ in
their Python state but trace to the same graph share one build.
"""

from __future__ import annotations

import functools
import hashlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from accel.capture.call import Call
from accel.capture.captures import Capture
from accel.capture.trace import trace
from accel.errors import AccelError, UnsupportedError, summarise
from accel.guard.current import State
from accel.protocol import Compiler, Executable, Graph, Item, Weight
from accel.recent import Recent
from accel.records import Record
from accel.store import Store

# A tiled VAE goes round nine shapes.
LOADED_BUILDS = 12
LOADED_CAPTURES = 128
_QUIET_SECONDS = 2
# A fault such as a full disk may pass.
_RETRY_SECONDS = 300


@functools.cache
def _source_digest() -> str:
    hashed = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        hashed.update(path.read_bytes())
    return hashed.hexdigest()


class _StaleCaptureError(Exception):
    """The call no longer traces as it did when it was stored, as under another PyTorch."""


@dataclass(frozen=True)
class _Refusal:
    reason: str
    until: float


@dataclass(frozen=True)
class Build:
    executable: Executable
    compiler: Compiler
    dtypes: frozenset[torch.dtype]


class Job:
    """One call on its way to a build. It is also the `Context` that the backend gets."""

    exported = None

    def __init__(self, name: str, store: Store, state: State, call: Call) -> None:
        self.name, self.store, self.state, self.call = name, store, state, call
        self.key: Any = (state.key, call.form, call.shapes)
        self.capture: Capture
        self._traced: tuple[Capture, Graph] | None = None

    @property
    def description(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape in self.call.shapes[:2] if shape)
        return f"{self.name} ({', '.join(shapes)})"

    @property
    def stored_key(self) -> object:
        return [_source_digest(), repr(self.key)]

    def trace(self) -> tuple[Capture, Graph]:
        self._traced = self._traced or trace(self.state.snapshot, self.call)
        return self._traced

    def graph(self) -> Graph:
        capture, graph = self.trace()
        if capture.fingerprint != self.capture.fingerprint:
            raise _StaleCaptureError
        return graph

    def cached(self, kind: str, key: object, make: Callable[[Path], None]) -> Path:
        with self.store.open(kind, key, make, self.description) as folder:
            return folder

    def progress(self, items: Sequence[Item], description: str) -> Iterable[Item]:
        title = f"accel: {self.name}, {description}"
        return tqdm(items, desc=title, delay=_QUIET_SECONDS, leave=False)

    def weights(self) -> Mapping[str, Weight]:
        return self.state.weights_with(self.capture.constants)


class Builds:
    """One component's captures and builds, of which memory holds the most recently used."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._captures: Recent[Capture | _Refusal] = Recent(LOADED_CAPTURES)
        self._builds: Recent[Build | _Refusal] = Recent(LOADED_BUILDS)

    def find_capture(self, job: Job) -> None:
        """Set `job.capture`, following a chain of them until one's conditions hold."""
        while True:
            job.capture = _unless_refused(
                self._captures, job.key, job, lambda: _stored_capture(job)
            )
            outcomes = job.capture.outcomes_for(job.call.leaves)
            if outcomes == job.capture.outcomes:
                return
            job.key = (job.key, *outcomes)

    def find_build(self, job: Job, compiler: Compiler) -> Executable:
        try:
            return self._build(job, compiler)
        except _StaleCaptureError:
            job.store.discard("captures", job.stored_key)
            del self._captures[job.key]
            self.find_capture(job)
            return self._build(job, compiler)

    def build_ahead(self, job: Job, compiler: Compiler) -> None:
        """Store a build for hardware that is not here, and do not load it."""
        self._stored_build(job, compiler, lambda folder: None)

    def unload(self, compiler: Compiler) -> None:
        self._drop(lambda build: build.compiler is compiler)

    def _drop(self, unwanted: Callable[[Build], bool]) -> None:
        for key, build in list(self._builds.items()):
            if isinstance(build, Build) and unwanted(build):
                del self._builds[key]

    def _build(self, job: Job, compiler: Compiler) -> Executable:
        def load() -> Build:
            # After `.to(dtype)`, the earlier builds' packed weights would be a second copy.
            self._drop(lambda build: build.dtypes != job.state.dtypes)
            executable = self._stored_build(job, compiler, functools.partial(compiler.load, job))
            return Build(executable, compiler, job.state.dtypes)

        return _unless_refused(
            self._builds, (job.capture.fingerprint, compiler), job, load
        ).executable

    def _stored_build(self, job: Job, compiler: Compiler, use: Callable[[Path], Item]) -> Item:
        record, earlier_builds = self._record, self._record.builds

        def build(folder: Path) -> None:
            compiler.build(job, folder)
            record.builds += 1

        key = [record.backend, compiler.key, job.capture.fingerprint]
        with job.store.open("builds", key, build, f"{record.backend}: {job.description}") as folder:
            record.cache_hits += record.builds == earlier_builds
            if folder not in record.artifacts:
                record.artifacts.append(folder)
            return use(folder)


def _stored_capture(job: Job) -> Capture:
    def make(folder: Path) -> None:
        job.trace()[0].save(folder)

    with job.store.open("captures", job.stored_key, make, job.description) as folder:
        return Capture.load(folder)


def _unless_refused(cache: Recent[Any], key: Any, job: Job, make: Callable[[], Item]) -> Item:
    """Remember a refusal too, so that a call that cannot be compiled is not tried at every step."""

    def attempt() -> Item | _Refusal:
        try:
            return make()
        except _StaleCaptureError:
            raise
        except AccelError as error:
            return _Refusal(str(error), math.inf)
        except OSError as error:
            return _Refusal(job.store.cannot_write(error), time.monotonic() + _RETRY_SECONDS)
        except Exception as error:
            return _Refusal(
                f"its build failed ({summarise(error)})", time.monotonic() + _RETRY_SECONDS
            )

    known = cache.get(key)
    if isinstance(known, _Refusal) and known.until < time.monotonic():
        del cache[key]
    found = cache.fetch(key, attempt)
    if isinstance(found, _Refusal):
        raise UnsupportedError(found.reason)
    return found
