"""Finds a call's capture: in memory, else in the store, else by tracing.

What a call depends on is known only once it has been traced. So the store keeps, for a call's key,
each set of `Reads` that a trace has made, and a capture under the digest of their footprint.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from accel.capture.call import require_no_gradients
from accel.capture.captures import Capture, Premises, outcomes_of
from accel.capture.trace import Refusal, trace
from accel.dispatch.contexts import CallContext
from accel.dispatch.openings import Openings
from accel.errors import UnsupportedError
from accel.guard.footprint import Footprint
from accel.guard.reads import Reads
from accel.guard.side_effects import SideEffectError
from accel.guard.versions import unusual_strides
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
        self._openings: LruCache[Openings] = LruCache(LOADED_CAPTURES)

    def find(self, context: CallContext, anew: bool = False, may_open: bool = False) -> float:
        """Set the context's `capture` and `footprint`, and return the seconds that the guard took.

        A capture whose conditions do not hold leads to the next. `anew` replaces the last one.
        With `may_open`, it may be one whose sizes are open.
        """
        snapshot, guarding = context.state.snapshot, 0.0
        while True:
            start, found = time.perf_counter(), None if anew else self._found.recall(context.key)
            footprint = found and found.premises.footprint(snapshot)
            guarding += time.perf_counter() - start
            if is_new := not (found and footprint):
                found = _traced(context) if anew else self._new(context, may_open)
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

    def _new(self, context: CallContext, may_open: bool) -> Capture | Refusal:
        call = context.call
        if not may_open or any(call.strides):
            return _stored(context, context.key) or _traced(context)
        form = context.state.key, call.form, tuple(map(len, call.shapes))
        openings = self._openings.fetch(form, Openings)
        found = (
            _resized(context, openings.captures)
            or _stored(context, context.key)
            or _opened(context, form, openings)
            or _traced(context)
        )
        if isinstance(found, Capture):
            openings.note(call.shapes, found)
        return found

    def _count_variant(self, premises: Premises, key: Any) -> None:
        variants = self._variants.setdefault(premises, set())
        if key not in variants and len(variants) >= MOST_VARIANTS:
            raise UnsupportedError(
                "each value of a Python number that it is given needs its own graph, and "
                f"there are over {MOST_VARIANTS}; pass the number as a tensor"
            )
        variants.add(key)


def _resized(context: CallContext, captures: Iterable[Capture]) -> Capture | None:
    snapshot = context.state.snapshot
    for capture in captures:
        premises, resized = capture.premises, capture.at(context.call.shapes)
        if resized and (footprint := premises.footprint(snapshot)):
            outcomes = outcomes_of(premises.conditions, context.call, snapshot, footprint)
            if outcomes == premises.outcomes:
                return resized
    return None


def _opened(context: CallContext, form: object, openings: Openings) -> Capture | None:
    """An open capture from the store or, if it is time for one, from a trace."""
    while capture := _stored(context, (form, len(openings.captures))):
        openings.captures.append(capture)
        if resized := _resized(context, [capture]):
            return resized
    snapshot = context.state.snapshot
    axes = openings.axes_to_open(context.call.shapes, len(snapshot.sources))
    if not axes or any(map(unusual_strides, snapshot.weights)):
        return None
    traced = trace(snapshot, context.call, axes)
    if isinstance(traced, Refusal):
        openings.is_refused = True
        return None
    context.open_trace = traced
    _store(context, (form, len(openings.captures)), traced[0])
    openings.captures.append(traced[0])
    return _resized(context, traced[:1])


def _stored(context: CallContext, call_key: object) -> Capture | None:
    snapshot, key = context.state.snapshot, _key(call_key)
    recalled = (context.store.recall(_KIND, [key, number]) for number in itertools.count())
    for reads in itertools.takewhile(bool, recalled):
        footprint = Footprint(snapshot.describer, Reads.from_json(reads))
        folder = context.store.find(_KIND, [key, reads, footprint.digest])
        if folder and not footprint.problem:
            with contextlib.suppress(OSError):  # It may have just been pruned.
                capture = Capture.load(folder)
                snapshot.footprints[capture.premises] = footprint
                return capture
    return None


def _traced(context: CallContext) -> Capture | Refusal:
    traced = context.trace()
    if isinstance(traced, Refusal):
        return traced
    _store(context, context.key, traced[0])
    return traced[0]


def _store(context: CallContext, call_key: object, capture: Capture) -> None:
    # Constants that were made from NumPy's arrays may be weights, which the store must not hold.
    if capture.constants and context.state.snapshot.footprints[capture.premises].has_arrays:
        return
    store, key, reads = context.store, _key(call_key), capture.premises.reads.as_json()
    with contextlib.suppress(OSError):  # The build will meet the same fault, and report it.
        for number in itertools.count():
            if store.remember(_KIND, [key, number], lambda: reads, context.description) == reads:
                break
        store.discard(_KIND, entry := [key, reads, capture.premises.digest])
        with store.open(_KIND, entry, capture.save, context.description):
            pass


def _key(call_key: object) -> object:
    return [source_digest(), repr(call_key)]
