"""Values that depend only on weights: made once, shared by builds, and remade when one changes."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from accel.protocol import Weight

from . import source
from .nodes import CAST, dense_strides, val

# Copying a weight this small once is cheaper than asking for it on every call.
_SMALL = 2**16


class Recipe(NamedTuple):
    """How to make one value. Recipes of one `family` differ only in a packing function's `hint`."""

    weights: Sequence[str]
    dtypes: Sequence[str | None]  # To read them in.
    source: str
    family: str
    strides: Sequence[int] | None  # None for what is not a plain tensor.
    may_borrow: bool


def recipe(node: fx.Node, borrow: bool) -> Recipe:
    needed: dict[fx.Node, None] = {}

    def visit(each: fx.Node) -> None:
        if each not in needed:
            for earlier in each.all_input_nodes:
                visit(earlier)
            needed[each] = None

    def dtype(weight: fx.Node) -> str | None:
        """A folded LoRA widens a weight, and rounding it before a cast would lose that."""
        users = [user.target for user in weight.users if user in needed]
        return None if {*users} == {CAST} else str(val(weight).dtype).removeprefix("torch.")

    visit(node)
    weights = [each for each in needed if each.op == "placeholder"]
    body = [each for each in needed if each.op != "placeholder"]
    is_tensor = torch.is_tensor(val(node))
    # Generated kernels take a writable address, which would make the guard hash the weight again.
    only_read = all(
        isinstance(user.target, torch._ops.OpOverload)
        for user in node.users
        if not user.meta["fixed"]
    )
    return Recipe(
        [each.meta["weight"] for each in weights],
        [dtype(each) for each in weights],
        source.write(weights, body, node),
        source.write(weights, body, node, without=["hint"]),
        dense_strides(val(node)) if is_tensor else None,
        borrow and not body and only_read and val(node).numel() > _SMALL,
    )


def conform(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The same values with these strides, copied only if they lie otherwise."""
    if all(
        a == b or n == 1 for a, b, n in zip(tensor.stride(), strides, tensor.shape, strict=True)
    ):
        return tensor
    return _copy(tensor, strides)


def _copy(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


_load = functools.lru_cache(maxsize=512)(source.load)


class _Cell:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._recipe, self._device = recipe, device
        self._versions: list[Hashable] | None = None
        self.value: Any = None  # None while it is the user's own tensor, which is never kept.

    def refresh(self, weights: Mapping[str, Weight]) -> None:
        versions = [weights[name].version for name in self._recipe.weights]
        if versions != self._versions:
            self._versions = self.value = None  # Frees the old value, and survives an interrupt.
            with torch.inference_mode(False), torch.no_grad():
                self.value = self._make(weights)
            self._versions = versions

    def _make(self, weights: Mapping[str, Weight]) -> Any:
        names, dtypes, text, _, strides, may_borrow = self._recipe
        tensors = [
            weights[name].read().to(self._device, getattr(torch, dtype) if dtype else None)
            for name, dtype in zip(names, dtypes, strict=True)
        ]
        value = _load(text, self._device)(*tensors)
        if strides is None:
            return value
        if may_borrow and value.is_contiguous() and value.is_set_to(weights[names[0]].read()):
            return None
        return _copy(value, strides)

    def layout(self) -> Hashable:
        """What tells one packing of a weight from another."""
        if isinstance(self.value, torch.nn.Module):
            return self.value.get_parameter("weight").shape
        if not getattr(self.value, "is_mkldnn", False):
            return None
        return torch.ops.mkldnn._get_mkldnn_serialized_md(self.value).numpy().tobytes()


class Prepared:
    """One component's values. Each lives for as long as a loaded build uses it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._cells: weakref.WeakValueDictionary[Hashable, _Cell] = weakref.WeakValueDictionary()
        self._fresh: tuple[object, object] = (None, None)

    def reader(self, recipes: Sequence[Recipe]) -> Callable[[Mapping[str, Weight]], list[Any]]:
        """Return a function from the current weights to these recipes' values."""
        cells: list[_Cell] = []
        token = object()

        def read(weights: Mapping[str, Weight]) -> list[Any]:
            with self._lock:
                if self._fresh[0] is not token or self._fresh[1] is not weights:
                    self._fresh = (None, None)
                    cells.extend(self._cell(each, weights) for each in recipes[len(cells) :])
                    for cell in cells:
                        cell.refresh(weights)
                    self._fresh = (token, weights)
                return [
                    weights[each.weights[0]].read() if cell.value is None else cell.value
                    for cell, each in zip(cells, recipes, strict=True)
                ]

        return read

    def _cell(self, recipe: Recipe, weights: Mapping[str, Weight]) -> _Cell:
        """Sizes for which oneDNN packs a weight alike share one copy of it."""
        if (cell := self._cells.get(repr(recipe))) is None:
            cell = _Cell(recipe, self._device)
            cell.refresh(weights)
            cell = self._cells.setdefault((repr(recipe._replace(source="")), cell.layout()), cell)
            self._cells[repr(recipe)] = cell
        return cell
