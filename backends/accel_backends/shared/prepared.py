"""Recipes for the values that a program makes from weights alone, such as packed copies."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from accel.protocol import Weight

from . import source
from .derived import Derived, DerivedValues
from .nodes import CAST, ancestors, dense_strides, val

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
    needed = ancestors(node)

    def dtype(weight: fx.Node) -> str | None:
        """A folded LoRA widens a weight, and rounding it before a cast would lose that."""
        users = [user.target for user in weight.users if user in needed]
        return None if {*users} == {CAST} else str(val(weight).dtype).removeprefix("torch.")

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
    axes = zip(tensor.stride(), strides, tensor.shape, strict=True)
    if all(actual == wanted or size == 1 for actual, wanted, size in axes):
        return tensor
    return _copy(tensor, strides)


def _copy(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


_load = functools.lru_cache(maxsize=512)(source.load)


class Value(Derived):
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        super().__init__(recipe.weights)
        self._recipe, self._device = recipe, device
        self._made: Any = None  # None if the user's own tensor serves, which is never kept.

    def read(self, weights: Mapping[str, Weight]) -> Any:
        return weights[self._names[0]].read() if self._made is None else self._made

    def _make(self, weights: Mapping[str, Weight]) -> None:
        self._made = None  # Frees the old value first.
        with torch.inference_mode(False), torch.no_grad():
            self._made = self._compute(weights)

    def _compute(self, weights: Mapping[str, Weight]) -> Any:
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
        if isinstance(self._made, torch.nn.Module):
            return self._made.get_parameter("weight").shape
        if not getattr(self._made, "is_mkldnn", False):
            return None
        return torch.ops.mkldnn._get_mkldnn_serialized_md(self._made).numpy().tobytes()


class Prepared(DerivedValues[Value]):
    def get(self, recipe: Recipe, device: torch.device, weights: Mapping[str, Weight]) -> Value:
        """Sizes for which oneDNN packs a weight alike share one copy of it."""
        if (value := self._values.get(repr(recipe))) is None:
            value = Value(recipe, device)
            value.refresh(weights)
            family = repr(recipe._replace(source="")), value.layout()
            value = self._values[repr(recipe)] = self._values.setdefault(family, value)
        return value
