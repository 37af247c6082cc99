"""Saying what an in-place operator does with operators that change nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.errors import UnsupportedError

aten = torch.ops.aten
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}


@functools.cache
def out_of_place(operator: Any) -> Any:
    """The operator that returns what this one writes, given the same arguments but any `out`."""
    name = operator.overloadpacket.__name__
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, operator.namespace), name, None)
    for overload in packet.overloads() if packet else ():
        other = getattr(packet, overload)
        if not other._schema.is_mutable and _inputs(other) == _inputs(operator):
            return other
    raise UnsupportedError(f"it uses {operator}, which has side effects")


def _inputs(operator: Any) -> list[str]:
    return [str(each.type) for each in operator._schema.arguments if not each.is_out]


def written(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments that it writes to, and the keywords that `out_of_place` takes."""
    schema = operator._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    targets = [given[x.name] for x in schema if x.alias_info and x.alias_info.is_write]
    if not all(map(torch.is_tensor, targets)):
        raise UnsupportedError(f"it uses {operator}, which has side effects")
    return targets, {x.name: kwargs[x.name] for x in schema if x.name in kwargs and not x.is_out}


def scattered(
    whole: Tensor, part: Tensor, operator: Any, args: Any, view: Callable[[Tensor], Tensor]
) -> Tensor:
    """`whole`, with `part` in the places that `view`, a call of `operator`, picks from it."""
    if operator in _SCATTERS:
        return _SCATTERS[operator](whole, part, *args[1:])
    if (whole.dtype, whole.is_conj(), whole.is_neg()) != (
        part.dtype,
        part.is_conj(),
        part.is_neg(),
    ):
        raise UnsupportedError(f"it writes to a tensor through {operator}")
    places = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
    picked = view(laid_out(places, whole)).flatten()
    return whole.flatten().index_put([picked], part.flatten()).view(whole.shape)


def laid_out(values: Tensor, like: Tensor) -> Tensor:
    """With its axes in the order that `like` has them in memory, since views of it may follow."""
    order = sorted(range(like.ndim), key=like.stride, reverse=True)
    if values.permute(order).is_contiguous():
        return values
    return values.permute(order).contiguous().permute(sorted(order, key=order.__getitem__))
