"""Finds a call's build: in memory, else in the store, else by compiling.

The graph of the call's capture selects the build. So calls that differ in their Python state but
trace to the same graph share one.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from accel.capture.trace import ChangedMeanwhileError
from accel.errors import AccelError, UnsupportedError, summarise
from accel.jobs import Job, StaleCaptureError, StoreContext
from accel.lookup import Captures
from accel.protocol import Compiler, Executable, Item
from accel.recent import Recent
from accel.records import Record

# A tiled VAE goes round nine shapes.
LOADED_BUILDS = 12
# A fault such as a full disk may pass.
_RETRY_SECONDS = 300


@dataclass(frozen=True)
class _Refusal:
    reason: str
    until: float


@dataclass(frozen=True)
class Build:
    executable: Executable
    compiler: Compiler
    dtypes: frozenset[torch.dtype]


class Builds:
    """One component's captures and builds, of which memory holds the most recently used."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.captures = Captures()
        self._builds: Recent[Build | _Refusal] = Recent(LOADED_BUILDS)

    def find_build(self, job: Job, compiler: Compiler) -> Executable:
        try:
            return self._build(job, compiler)
        except StaleCaptureError:
            self.captures.find(job, anew=True)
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


def _unless_refused(
    cache: Recent[Any], key: Any, job: Job, make: Callable[..., Item], *arguments: Any
) -> Item:
    """Remember a refusal too, so that a call that cannot be compiled is not tried at every step."""
    found = cache.fetch(key, _attempt, make, job, *arguments)
    if isinstance(found, _Refusal) and found.until < time.monotonic():
        del cache[key]
        found = cache.fetch(key, _attempt, make, job, *arguments)
    if isinstance(found, _Refusal):
        raise UnsupportedError(found.reason)
    return found


def _attempt(make: Callable[..., Item], job: Job, *arguments: Any) -> Item | _Refusal:
    try:
        return make(job, *arguments)
    except (StaleCaptureError, ChangedMeanwhileError):
        raise
    except AccelError as error:
        return _Refusal(str(error), math.inf)
    except OSError as error:
        return _Refusal(job.store.cannot_write(error), time.monotonic() + _RETRY_SECONDS)
    except Exception as error:
        return _Refusal(f"its build failed ({summarise(error)})", time.monotonic() + _RETRY_SECONDS)
