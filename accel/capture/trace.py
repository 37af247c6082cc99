"""Tracing one call, leaving no mark on the user's objects."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace

import torch

from accel.capture.attempt import Attempt, Axes, Lessons
from accel.capture.call import Call
from accel.capture.captures import Capture, Premises
from accel.capture.graphs import fingerprint
from accel.capture.observer import NeedsImportError
from accel.errors import UnsupportedError, summarise
from accel.guard.snapshot import Snapshot
from accel.guard.watch import Change
from accel.protocol import Graph, tracing, without_collections

Traced = tuple[Capture, Graph]
_CHANGED_DURING_TRACE = "it was changed while it was being traced"
_READS_VALUES = "its control flow, a size or a Python number depends on a tensor's values"
_GRADIENT_MODE = ("is_grad_enabled", "set_grad_enabled")
_DATA_DEPENDENT = ("DataDependent", "DynamicOutputShape")


class ChangedMeanwhileError(UnsupportedError):
    """Another thread changed the model during a trace, so the next call may do better."""


@dataclass(frozen=True)
class Refusal:
    """Why a call cannot be captured, for as long as the premises hold."""

    premises: Premises
    reason: str


def trace(snapshot: Snapshot, call: Call, open_axes: Axes = ()) -> Traced | Refusal:
    # Unrelated objects' finalisers would also seem to be part of the call.
    with tracing, without_collections():
        tracer = _Tracer(snapshot, call, open_axes)
        outcome = tracer.outcome()
        if isinstance(outcome, tuple) and tracer.has_strides:
            outcome = tracer.with_contiguous_graph(outcome)
    if snapshot.watch.changed() and Snapshot(snapshot.root.module).key != snapshot.key:
        raise ChangedMeanwhileError(_CHANGED_DURING_TRACE)
    return outcome


class _Tracer:
    def __init__(self, snapshot: Snapshot, call: Call, open_axes: Axes) -> None:
        self._snapshot, self._call = snapshot, call
        originals = filter(snapshot.describer.has_seen, snapshot.root.module.modules())
        self._lessons = Lessons(
            symbolic=len(call.leaves) > len(call.tensors),
            open_axes=open_axes,
            originals=frozenset(map(id, originals)),
        )
        self.has_strides = False
        self._undone: dict[object, Change] = {}
        self._outgrown: list[Lessons] = []  # Those of retried attempts that changed something.
        self._symbolic: Attempt | None = None  # The attempt with symbols, if that has failed.

    def outcome(self) -> Traced | Refusal:
        attempt = self._last_attempt()
        outcome, self.has_strides = self._result(attempt), attempt.has_strides
        if attempt.changes and not self._has_filled_caches(attempt, outcome):
            self._undo(attempt)
        elif attempt.changes:
            return outcome
        if not self._undone:
            return outcome
        # Trace again: a change that repeats is the call's. Any other is another thread's: redo it.
        undone, again = self._undone.copy(), self._last_attempt()
        self._undo(again)
        repeated = set(again.changes)
        for lessons in self._outgrown if again.error and undone.keys() - repeated else ():
            earlier = Attempt(self._snapshot, self._call, lessons)  # It may get further.
            earlier.undo()
            repeated.update(earlier.changes)
        for key in undone.keys() - repeated:
            undone[key].redo()
        if not repeated:
            raise ChangedMeanwhileError(_CHANGED_DURING_TRACE)
        reason = "a call changes Python state, such as a list or a counter"
        return self._refusal(again, UnsupportedError(reason))

    def with_contiguous_graph(self, traced: Traced) -> Traced:
        """Unless the code reads strides, the build for contiguous tensors serves this call too."""
        attempt = Attempt(self._snapshot, self._call, replace(self._lessons, keeps_strides=False))
        dense = self._result(attempt)
        attempt.undo()
        if isinstance(dense, Refusal) or dense[0].inputs != traced[0].inputs:
            return traced
        if len({fingerprint(graph, any_strides=True) for _, graph in (traced, dense)}) > 1:
            return traced
        return replace(traced[0], fingerprint=dense[0].fingerprint), dense[1]

    def _last_attempt(self) -> Attempt:
        while True:
            attempt = Attempt(self._snapshot, self._call, self._lessons)
            if not self._should_retry(attempt):
                return attempt

    def _should_retry(self, attempt: Attempt) -> bool:
        """Whether the attempt has found something that the next can use. If so, it is undone."""
        error, lessons = attempt.error, self._lessons
        asks_for_gradients = not attempt.reads.attributes.isdisjoint(_GRADIENT_MODE)
        lessons = replace(
            lessons,
            held=lessons.held | attempt.reached(),
            originals=lessons.originals | attempt.compared_layers(),
            records_gradients=lessons.records_gradients
            or (asks_for_gradients and self._call.records_gradients),
        )
        is_ours = isinstance(error, UnsupportedError | NeedsImportError)
        if lessons.symbolic and error and not is_ours:  # Some code needs real numbers.
            lessons.symbolic, self._symbolic = False, attempt
        if lessons.summary == self._lessons.summary and not isinstance(error, NeedsImportError):
            if not attempt.observer.memos.has_filled:
                return False
            lessons.may_fill = False  # The graph stands only for calls that find the entries.
        if attempt.changes:
            self._outgrown.append(self._lessons)
        self._lessons = lessons
        self._undo(attempt)
        if isinstance(error, NeedsImportError):
            try:
                importlib.import_module(str(error))
            except ImportError:  # The code may be ready for that.
                lessons.failed_imports.add(str(error))
        return True

    def _result(self, attempt: Attempt) -> Traced | Refusal:
        try:
            if attempt.error:
                raise attempt.error
            asks = "is_inference_mode_enabled" in attempt.reads.attributes
            if asks and torch.is_inference_mode_enabled():
                raise UnsupportedError("it asks whether inference mode is on, which no trace has")
            return attempt.capture()
        except UnsupportedError as error:
            return self._refusal(attempt, error)
        except Exception as error:
            cause = f"it cannot be traced ({summarise(error)})"
            is_of_values = type(error).__name__.startswith(_DATA_DEPENDENT)
            return self._refusal(
                attempt, UnsupportedError(_READS_VALUES if is_of_values else cause)
            )

    def _refusal(self, attempt: Attempt, error: UnsupportedError) -> Refusal:
        if self._symbolic:  # Its conditions hold for many values, so each need not be traced.
            attempt.replay.conditions = self._symbolic.replay.conditions
        return Refusal(attempt.premises()[0], str(error))

    def _has_filled_caches(self, attempt: Attempt, outcome: Traced | Refusal) -> bool:
        """Whether it has only done what eager's first call does, and no later call does again."""
        if isinstance(outcome, Refusal) or not all(x.fills_cache for x in attempt.changes.values()):
            return False
        second = Attempt(self._snapshot, self._call, self._lessons)
        second.undo()
        again = None if second.changes else self._result(second)
        return isinstance(again, tuple) and _computation(again[0]) == _computation(outcome[0])

    def _undo(self, attempt: Attempt) -> None:
        attempt.undo()
        self._undone |= attempt.changes


def _computation(capture: Capture) -> object:
    return capture.fingerprint, capture.structure, capture.placements, capture.premises.outcomes
