"""A real call made again on other tensors, which is what a tracer needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from accel.capture.call import Call, is_leaf
from accel.capture.numbers import Condition, Symbol, SymbolsInOperators, fixed
from accel.capture.structure import flatten, unflatten
from accel.capture.twin import Twin
from accel.errors import UnsupportedError
from accel.guard import origins
from accel.guard.snapshot import Snapshot


class Replay:
    """Calling it fills in `conditions` and the result's `structure`."""

    def __init__(self, snapshot: Snapshot, call: Call, symbolic: bool) -> None:
        self._snapshot, self._call, self._symbolic = snapshot, call, symbolic
        self.conditions: set[Condition] = set()
        self.structure: Any = None

    def __call__(
        self, weights: Mapping[str, torch.Tensor], tensors: Sequence[torch.Tensor | None]
    ) -> tuple[torch.Tensor, ...]:
        """`tensors` has one item for each of the call's leaves. None keeps the leaf as it is."""
        leaves = [self._stand_in(position, tensor) for position, tensor in enumerate(tensors)]
        args, kwargs, scales = unflatten(self._call.structure, iter(leaves))
        twin = Twin(self._snapshot, weights, scales)
        has_symbols = any(type(leaf) is Symbol for leaf in leaves)
        with (
            SymbolsInOperators() if has_symbols else contextlib.nullcontext(),
            _unchanged_arguments(twin.root, (args, kwargs)),
        ):
            result = self._call.entry(twin.root, *args, **kwargs)
        twin.require_unchanged()
        self.structure, outputs = flatten_result(result)
        if not outputs:
            raise UnsupportedError("it returns no tensors")
        return tuple(outputs)

    def _stand_in(self, position: int, tensor: torch.Tensor | None) -> Any:
        leaf = self._call.leaves[position]
        if tensor is None or torch.is_tensor(leaf):
            return leaf if tensor is None else tensor
        symbol = Symbol(leaf, tensor, {position}, self.conditions)
        return symbol if self._symbolic else fixed(symbol)


def flatten_result(result: Any) -> tuple[Any, list[torch.Tensor]]:
    leaves: list[Any] = []
    structure = flatten(result, leaves, lambda x: type(x) is Symbol or torch.is_tensor(x))
    if any(type(leaf) is Symbol for leaf in leaves):
        return flatten_result(unflatten(structure, map(fixed, leaves)))
    return structure, leaves


@contextlib.contextmanager
def _unchanged_arguments(module: nn.Module, arguments: Any) -> Iterator[None]:
    before: list[Any] = []
    after: list[Any] = []
    structure = flatten(arguments, before, is_leaf)
    yield
    same_structure = flatten(arguments, after, is_leaf) == structure
    if same_structure and list(map(id, after)) == list(map(id, before)):
        return
    # diffusers' models use up lists of residuals, which its pipelines make anew for each step.
    only_lost = len(after) < len(before) and set(map(id, after)) <= set(map(id, before))
    if not (only_lost and origins.package_of(type(module)) == "diffusers"):
        raise UnsupportedError("a call changes a list or dict that it is given")
