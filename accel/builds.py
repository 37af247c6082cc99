"""Finds a call's build: in memory, else in the store, else by tracing and compiling.

A call's key selects a capture, and the capture's graph selects a build. So calls that differ in
their Python state but trace to the same graph share one build.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from accel.capture.captures import Capture
from accel.capture.trace import ChangedMeanwhileError
from accel.errors import AccelError, SideEffectError, UnsupportedError, summarise
from accel.jobs import Job, StaleCaptureError, StoreContext
from accel.protocol import Compiler, Executable, Item
from accel.recent import Recent
from accel.records import Record

# A tiled VAE goes round nine shapes.
LOADED_BUILDS = 12
LOADED_CAPTURES = 128
# More than this would be loaded and dropped again at every step.
MOST_VARIANTS = LOADED_BUILDS
# A fault such as a full disk may pass.
_RETRY_SECONDS = 300


@dataclass(frozen=True)
class _Refusal:
    reason: str
    until: float
    kind: type[UnsupportedError] = UnsupportedError


@dataclass(frozen=True)
class Build:
    executable: Executable
    compiler: Compiler
    dtypes: frozenset[torch.dtype]


class Builds:
    """One component's captures and builds, of which memory holds the most recently used."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._captures: Recent[Capture | _Refusal] = Recent(LOADED_CAPTURES)
        self._builds: Recent[Build | _Refusal] = Recent(LOADED_BUILDS)
        self._variants: WeakKeyDictionary[Capture, set[Any]] = WeakKeyDictionary()

    def find_capture(self, job: Job) -> None:
        """Set `job.capture`, following a chain of them until one's conditions hold."""
        while True:
            job.capture = _unless_refused(self._captures, job.key, job, _stored_capture)
            outcomes = job.capture.outcomes_for(job.call.leaves)
            if outcomes == job.capture.outcomes:
                return
            job.key = (job.key, *outcomes)
            variants = self._variants.setdefault(job.capture, set())
            if job.key not in variants and len(variants) >= MOST_VARIANTS:
                raise UnsupportedError(
                    "each value of a Python number that it is given needs its own graph, and "
                    f"there are over {MOST_VARIANTS}; pass the number as a tensor"
                )
            variants.add(job.key)

    def find_build(self, job: Job, compiler: Compiler) -> Executable:
        try:
            return self._build(job, compiler)
        except StaleCaptureError:
            job.store.discard("captures", job.stored_key)
            del self._captures[job.key]
            self.find_capture(job)
            return self._build(job, compiler)

    def build_ahead(self, job: Job, compiler: Compiler) -> None:
        """Store a build for hardware that is not here, and do not load it."""
        stored_build(job, compiler, self._record, lambda folder: None)

    def unload(self, compiler: Compiler, fingerprint: str | None = None) -> None:
        """Drop one of a compiler's builds from memory, or by default all of them."""
        if fingerprint is None:
            self._drop(lambda build: build.compiler is compiler)
        else:
            key: Any = fingerprint, compiler
            self._builds.pop(key, None)

    def _drop(self, unwanted: Callable[[Build], bool]) -> None:
        for key, build in list(self._builds.items()):
            if isinstance(build, Build) and unwanted(build):
                del self._builds[key]

    def _build(self, job: Job, compiler: Compiler) -> Executable:
        key = job.capture.fingerprint, compiler
        return _unless_refused(self._builds, key, job, self._load, compiler).executable

    def _load(self, job: Job, compiler: Compiler) -> Build:
        # After `.to(dtype)`, the earlier builds' packed weights would be a second copy.
        self._drop(lambda build: build.dtypes != job.state.dtypes)
        load = functools.partial(compiler.load, job)
        return Build(stored_build(job, compiler, self._record, load), compiler, job.state.dtypes)


def stored_build(
    context: StoreContext, compiler: Compiler, record: Record, use: Callable[[Path], Item]
) -> Item:
    """Call `use` on the build's folder, which is made first if the store lacks it."""
    earlier_builds = record.builds

    def build(folder: Path) -> None:
        compiler.build(context, folder)
        record.builds += 1

    key = [record.backend, compiler.key, context.fingerprint]
    description = f"{record.backend}: {context.description}"
    with context.store.open("builds", key, build, description) as folder:
        record.cache_hits += record.builds == earlier_builds
        if folder not in record.artifacts:
            record.artifacts.append(folder)
        return use(folder)


def _stored_capture(job: Job) -> Capture:
    def make(folder: Path) -> None:
        job.trace()[0].save(folder)

    with job.store.open("captures", job.stored_key, make, job.description) as folder:
        return Capture.load(folder)


def _unless_refused(
    cache: Recent[Any], key: Any, job: Job, make: Callable[..., Item], *arguments: Any
) -> Item:
    """Remember a refusal too, so that a call that cannot be compiled is not tried at every step."""
    found = cache.fetch(key, _attempt, make, job, *arguments)
    if isinstance(found, _Refusal) and found.until < time.monotonic():
        del cache[key]
        found = cache.fetch(key, _attempt, make, job, *arguments)
    if isinstance(found, _Refusal):
        raise found.kind(found.reason)
    return found


def _attempt(make: Callable[..., Item], job: Job, *arguments: Any) -> Item | _Refusal:
    try:
        return make(job, *arguments)
    except (StaleCaptureError, ChangedMeanwhileError):
        raise
    except SideEffectError as error:
        return _Refusal(str(error), math.inf, SideEffectError)
    except AccelError as error:
        return _Refusal(str(error), math.inf)
    except OSError as error:
        return _Refusal(job.store.cannot_write(error), time.monotonic() + _RETRY_SECONDS)
    except Exception as error:
        return _Refusal(f"its build failed ({summarise(error)})", time.monotonic() + _RETRY_SECONDS)
