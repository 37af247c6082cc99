"""Finds a call's capture: in memory, else in the store, else by tracing.

What a call depends on is known only once it has been traced. So the store keeps, for a call's key,
each set of `Reads` that a trace has made, and a capture under the digest of their footprint.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from accel.capture.call import require_no_gradients
from accel.capture.captures import Capture, Premises, outcomes_of
from accel.capture.trace import Refusal
from accel.dispatch.contexts import CallContext
from accel.errors import UnsupportedError
from accel.guard.footprint import Footprint
from accel.guard.reads import Reads
from accel.guard.side_effects import SideEffectError
from accel.machine import source_digest
from accel.support.lru import LruCache

LOADED_CAPTURES = 128
MOST_VARIANTS = 12
_KIND = "captures"


class Captures:
    """One component's, of which memory holds the most recently used."""

    def __init__(self) -> None:
        self._found: LruCache[Capture | Refusal] = LruCache(LOADED_CAPTURES)
        self._variants: WeakKeyDictionary[Premises, set[Any]] = WeakKeyDictionary()

    def find(self, context: CallContext, anew: bool = False) -> float:
        """Set the context's `capture` and `footprint`, and return the seconds that the guard took.

        A capture whose conditions do not hold leads to the next. `anew` replaces the last one.
        """
        snapshot, guarding = context.state.snapshot, 0.0
        while True:
            start, found = time.perf_counter(), None if anew else self._found.recall(context.key)
            footprint = found and found.premises.footprint(snapshot)
            guarding += time.perf_counter() - start
            if is_new := not (found and footprint):
                found = (None if anew else _stored(context)) or _traced(context)
                self._found.keep(context.key, found)
                footprint = snapshot.footprints[found.premises]
            premises = found.premises
            outcomes = outcomes_of(premises.conditions, context.call, snapshot, footprint)
            if outcomes == premises.outcomes:
                break
            context.key = (context.key, *outcomes)
            self._count_variant(premises, context.key)
        if isinstance(found, Refusal):
            raise SideEffectError(found.reason, footprint)
        if context.call.records_gradients:
            require_no_gradients(map(footprint.tensors.__getitem__, found.held))
        for container in map(context.call.containers.__getitem__, found.changed):
            if snapshot.watch.has_container(container) or footprint.watch.has_container(container):
                raise UnsupportedError("a call changes a list or dict that it also keeps")
        context.capture, context.footprint = found, footprint
        if is_new:
            context.recall_layouts()
        return guarding

    def _count_variant(self, premises: Premises, key: Any) -> None:
        variants = self._variants.setdefault(premises, set())
        if key not in variants and len(variants) >= MOST_VARIANTS:
            raise UnsupportedError(
                "each value of a Python number that it is given needs its own graph, and "
                f"there are over {MOST_VARIANTS}; pass the number as a tensor"
            )
        variants.add(key)


def _stored(context: CallContext) -> Capture | None:
    snapshot = context.state.snapshot
    for reads in _stored_reads(context):
        footprint = Footprint(snapshot.describer, Reads.from_json(reads))
        folder = context.store.find(_KIND, [_key(context), reads, footprint.digest])
        if folder and not footprint.problem:
            with contextlib.suppress(OSError):  # It may have just been pruned.
                capture = Capture.load(folder)
                snapshot.footprints[capture.premises] = footprint
                return capture
    return None


def _stored_reads(context: CallContext) -> Iterator[Any]:
    recalled = (
        context.store.recall(_KIND, [_key(context), number]) for number in itertools.count()
    )
    return itertools.takewhile(bool, recalled)


def _traced(context: CallContext) -> Capture | Refusal:
    traced = context.trace()
    if isinstance(traced, Refusal):
        return traced
    capture = traced[0]
    # Constants that were made from NumPy's arrays may be weights, which the store must not hold.
    if not (capture.constants and context.state.snapshot.footprints[capture.premises].has_arrays):
        with contextlib.suppress(OSError):  # The build will meet the same fault, and report it.
            _store(context, capture)
    return capture


def _store(context: CallContext, capture: Capture) -> None:
    store, reads = context.store, capture.premises.reads.as_json()
    for number in itertools.count():
        stored = store.remember(_KIND, [_key(context), number], lambda: reads, context.description)
        if stored == reads:
            break
    key = [_key(context), reads, capture.premises.digest]
    store.discard(_KIND, key)
    with store.open(_KIND, key, capture.save, context.description):
        pass


def _key(context: CallContext) -> object:
    return [source_digest(), repr(context.key)]
