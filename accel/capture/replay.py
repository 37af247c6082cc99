"""A real call made again on other tensors, which is what a tracer needs."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from accel.capture.call import Call, is_leaf
from accel.capture.numbers import Expression, Symbol, fixed, value_of
from accel.capture.observer import Observer
from accel.capture.operators import Operators, StandIns
from accel.capture.structure import (
    Flattener,
    changeable,
    class_names,
    items_of,
    require_remakable,
    unflatten,
)
from accel.capture.twin import Twin, unchanging
from accel.errors import UnsupportedError
from accel.guard.reads import Reads
from accel.guard.snapshot import Layer, Snapshot


class Replay:
    """Calling it fills in the attributes.

    `structure` is that of the result, and then of the new contents of each list or dict among the
    arguments that the call has `changed`.
    """

    def __init__(
        self, snapshot: Snapshot, call: Call, symbolic: bool, originals: Collection[int] = ()
    ) -> None:
        self._snapshot, self._call, self._symbolic = snapshot, call, symbolic
        self._originals = originals
        self.copies: dict[Layer, nn.Module] = {}
        self.conditions: set[Expression] = set()
        self.structure: Any = None
        self.changed: list[int] = []
        self.operators = Operators(StandIns(), None)

    def __call__(
        self,
        weights: Mapping[str, Tensor],
        tensors: Sequence[Tensor | None],
        observer: Observer | None = None,
        stand_ins: StandIns | None = None,
    ) -> tuple[Tensor, ...]:
        """`tensors` has one item for each of the call's leaves. None keeps the leaf as it is."""
        require_remakable((self._call.args, self._call.kwargs), is_leaf)
        leaves = [self._stand_in(position, tensor) for position, tensor in enumerate(tensors)]
        containers: list[Any] = []
        *_, arguments, keywords, scaling = self._call.structure
        remaining = iter(leaves)
        args, kwargs = (unflatten(each, remaining, containers) for each in (arguments, keywords))
        scales = unflatten(scaling, remaining)
        strengths = _strengths(scales)
        before = list(map(_contents, containers))
        twin = Twin(self._snapshot, weights, scales, self._originals)
        self.copies = twin.copies
        working = self._call.half_dtypes({tensor.dtype for tensor in self._snapshot.weights})
        self.operators = Operators(stand_ins or StandIns(), observer, working)
        observing: Any = contextlib.nullcontext()
        if observer:
            observer.has_symbols = any(type(leaf) is Symbol for leaf in leaves)
            observing = observer.observing(_classes_of(self._call.structure))
        with unchanging(twin.root), observing, self.operators:
            result = self._call.entry(twin.root, *args, **kwargs)
        if not np.allclose(_strengths(scales), strengths):  # Scaling and unscaling is rounded.
            raise UnsupportedError("a call leaves an adapter's scale changed")

        self.changed = [n for n, each in enumerate(containers) if _differs(each, before[n])]
        if any(changeable(containers[number]) is None for number in self.changed):
            raise UnsupportedError("a call changes an object that it is given")
        outcome = with_changes(result, containers, self.changed)
        require_remakable(outcome, _is_result)
        self.structure, outputs = flatten_result(outcome, containers)
        if not outputs:
            raise UnsupportedError("it returns no tensors")
        if observer:
            _require_made_by_call(outcome, containers, observer)
            return tuple(map(self.operators.stand_in, outputs))
        return tuple(outputs)

    def _stand_in(self, position: int, tensor: Tensor | None) -> Any:
        leaf = self._call.leaves[position]
        if tensor is None or torch.is_tensor(leaf):
            return leaf if tensor is None else tensor
        symbol = Symbol(leaf, tensor, ("leaf", position), self.conditions)
        return symbol if self._symbolic else fixed(symbol)


def with_changes(result: Any, containers: Sequence[Any], changed: Sequence[int]) -> tuple[Any, ...]:
    return result, *(changeable(containers[number]).copy() for number in changed)


def flatten_result(result: Any, containers: Sequence[Any] = ()) -> tuple[Any, list[Tensor]]:
    """`containers` are the arguments' own, which a result may hold."""
    flattener = Flattener(_is_result, list(containers))
    structure, leaves = flattener.flatten(result), flattener.leaves
    if any(type(leaf) is Symbol for leaf in leaves):
        return flatten_result(unflatten(structure, map(fixed, leaves), [*containers]), containers)
    return structure, leaves


def _is_result(value: object) -> bool:
    return type(value) is Symbol or torch.is_tensor(value)


def _require_made_by_call(outcome: Any, containers: Sequence[Any], observer: Observer) -> None:
    flattener = Flattener(_is_result, list(containers))
    flattener.flatten(outcome)
    if any(map(observer.follower.describer.has_seen, flattener.containers)):
        raise UnsupportedError("it returns a list or dict that it keeps")


def _classes_of(structure: Any) -> Reads:
    """The arguments' classes may have methods and settings too."""
    names = [name.partition(":") for name in set(class_names(structure))]
    paths = {part for *_, path in names for part in path.split(".")}
    return Reads(imports={module for module, *_ in names}, attributes=paths)


def _strengths(scales: Any) -> list[float]:
    return [value_of(each) for each in tree_leaves(scales) if isinstance(each, int | float)]


def _contents(container: Any) -> list[Any]:
    items = items_of(container)
    return list(container) if items is None else [*items, *items.values()]


def _differs(container: Any, before: list[Any]) -> bool:
    now = _contents(container)
    return len(now) != len(before) or any(map(operator.is_not, now, before))
