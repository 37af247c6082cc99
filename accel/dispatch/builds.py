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

from accel.capture.captures import Opening
from accel.capture.trace import ChangedMeanwhileError
from accel.dispatch.contexts import CallContext, StaleCaptureError, StoreContext
from accel.dispatch.lookup import Captures
from accel.dispatch.records import Record
from accel.dispatch.refusals import GraphRefusedError
from accel.errors import AccelError, UnsupportedError, summarise
from accel.protocol import Compiler, Executable, Item, OpenBuild, Resizer
from accel.support.lru import LruCache

# A tiled VAE goes round nine shapes.
LOADED_BUILDS = 12
# A fault such as a full disk may pass.
_RETRY_SECONDS = 300
_KIND = "builds"


@dataclass(frozen=True)
class _FailedBuild:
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

    def __init__(self, record: Record, captures: Captures) -> None:
        self._record, self.captures = record, captures
        self._builds: LruCache[Build | _FailedBuild] = LruCache(LOADED_BUILDS)
        # The builds that threads are making without the lock, and each one's result once made.
        self._under_way: dict[object, list[Any]] = {}
        self._open_builds: LruCache[OpenBuild | _FailedBuild] = LruCache(LOADED_BUILDS)

    def find_build(self, context: CallContext, compiler: Compiler) -> Executable:
        try:
            return self._build(context, compiler)
        except StaleCaptureError:
            self.captures.find(context, anew=True)
            return self._build(context, compiler)

    def build_ahead(self, context: CallContext, compiler: Compiler) -> None:
        """Store a build for hardware that is not here, and do not load it."""
        stored_build(context, compiler, self._record, lambda folder: None)

    def unload(self, compiler: Compiler, fingerprint: str | None = None) -> None:
        """Drop one of a compiler's builds from memory, or by default all of them."""
        if fingerprint is None:
            self._drop(lambda build: build.compiler is compiler)
        else:
            key: Any = fingerprint, compiler
            self._builds.pop(key, None)

    def unload_all(self) -> None:
        self._drop(lambda build: True)

    def _drop(self, unwanted: Callable[[Build], bool]) -> None:
        for key, build in list(self._builds.items()):
            if isinstance(build, Build) and unwanted(build):
                del self._builds[key]

    def _build(self, context: CallContext, compiler: Compiler) -> Executable:
        key = context.capture.fingerprint, compiler
        return _fetch_or_raise(self._builds, key, context, self._load, compiler).executable

    def _load(self, context: CallContext, compiler: Compiler) -> Build:
        # After `.to(dtype)`, the earlier builds' packed weights would be a second copy.
        self._drop(lambda build: build.dtypes != context.state.dtypes)
        opening = context.capture.opening
        executable = self._resized(context, compiler, opening) if opening else None
        if executable is None:
            executable = self._of_one_size(context, compiler)
        return Build(executable, compiler, context.state.dtypes)

    def _of_one_size(self, context: CallContext, compiler: Compiler) -> Executable:
        key: Any = context.fingerprint, compiler
        if isinstance(kept := self._builds.get(key), Build):  # Made while resizing was tried.
            return kept.executable
        is_stored = context.store.find(_KIND, _key(self._record, compiler, context.fingerprint))
        if not is_stored:
            context.graph()  # Tracing needs the model, which building does not.
        load = functools.partial(compiler.load, context)
        stored = functools.partial(stored_build, context, compiler, self._record, load)
        return self._once(context, key, stored, must_build=not is_stored)

    def _resized(self, context: CallContext, compiler: Any, opening: Opening) -> Executable | None:
        """None if this size needs a build of its own."""
        key = opening.fingerprint, compiler
        try:
            build = _fetch_or_raise(self._open_builds, key, context, self._open, compiler, opening)
        except (UnsupportedError, StaleCaptureError):
            return None
        with context.unlocked():  # The size may need a kernel that no other has.
            return build.at(context, opening.sizes_in(context.call.shapes) or {})

    def _open(self, context: CallContext, compiler: Any, opening: Opening) -> OpenBuild:
        if not isinstance(compiler, Resizer):
            raise UnsupportedError("its backend builds each size")
        key = _key(self._record, compiler, opening.fingerprint)
        graph = None if context.store.find(_KIND, key) else context.open_graph(opening)

        def build(folder: Path) -> None:
            compiler.build_open(graph or context.open_graph(opening), folder)

        stored = functools.partial(_stored, context, key, self._record, build, compiler.load_open)
        return self._once(context, (opening.fingerprint, compiler), stored, must_build=bool(graph))

    def _once(
        self, context: CallContext, key: object, load: Callable[[], Item], must_build: bool
    ) -> Item:
        """A build lets other calls by. Those that need the same one wait for it, and share it."""
        if not (must_build or key in self._under_way):
            return load()
        made = self._under_way.setdefault(key, [])
        try:
            with context.unlocked():  # Builds take turns.
                if not made:
                    made.append(load())
                return made[0]
        finally:
            self._under_way.pop(key, None)


def stored_build(
    context: StoreContext, compiler: Compiler, record: Record, use: Callable[[Path], Item]
) -> Item:
    """Call `use` on the build's folder, which is made first if the store lacks it."""
    key = _key(record, compiler, context.fingerprint)
    return _stored(context, key, record, functools.partial(compiler.build, context), use)


def _key(record: Record, compiler: Any, fingerprint: str) -> object:
    return [record.backend, compiler.key, fingerprint]


def _stored(
    context: StoreContext,
    key: object,
    record: Record,
    make: Callable[[Path], None],
    use: Callable[[Path], Item],
) -> Item:
    earlier_builds = record.builds

    def build(folder: Path) -> None:
        make(folder)
        record.builds += 1

    description = f"{record.backend}: {context.description}"
    with context.store.open(_KIND, key, build, description) as folder:
        record.cache_hits += record.builds == earlier_builds
        if folder not in record.artifacts:
            record.artifacts.append(folder)
        return use(folder)


def _fetch_or_raise(
    cache: LruCache[Any], key: Any, context: CallContext, make: Callable[..., Item], *arguments: Any
) -> Item:
    """Cache a failure too, so that a call that cannot be compiled is not tried at every step."""
    found = cache.fetch(key, _make_or_fail, make, context, *arguments)
    if isinstance(found, _FailedBuild) and found.until < time.monotonic():
        del cache[key]
        found = cache.fetch(key, _make_or_fail, make, context, *arguments)
    if isinstance(found, _FailedBuild):
        raise found.kind(found.reason)
    return found


def _make_or_fail(
    make: Callable[..., Item], context: CallContext, *arguments: Any
) -> Item | _FailedBuild:
    try:
        return make(context, *arguments)
    except (StaleCaptureError, ChangedMeanwhileError):
        raise
    except UnsupportedError as error:
        return _FailedBuild(str(error), math.inf, GraphRefusedError)
    except AccelError as error:
        return _FailedBuild(str(error), math.inf)
    except OSError as error:
        return _FailedBuild(context.store.cannot_write(error), time.monotonic() + _RETRY_SECONDS)
    except Exception as error:
        return _FailedBuild(
            f"its build failed ({summarise(error)})", time.monotonic() + _RETRY_SECONDS
        )
