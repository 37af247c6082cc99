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


def require_to_fit(operator: Any, target: Tensor, result: Tensor) -> None:
    """An `out` tensor takes the result's size, and a reduction computes in that tensor's dtype."""
    if result.shape != target.shape:
        raise UnsupportedError(f"{operator} changes the size of a tensor")
    schema = operator._schema.arguments
    takes_dtype = any(x.is_out for x in schema) and any(x.name == "dtype" for x in schema)
    if takes_dtype and result.dtype != target.dtype:
        raise UnsupportedError(f"{operator} takes its dtype from `out`")


def scattered(
    whole: Tensor, part: Tensor, operator: Any, args: Any, view: Callable[[Tensor], Tensor]
) -> Tensor:
    """`whole`, with `part` in the places that `view`, a call of `operator`, picks from it."""
    if operator in _SCATTERS:
        return _SCATTERS[operator](whole, part, *args[1:])
    if len({(x.dtype, x.is_conj(), x.is_neg()) for x in (whole, part)}) > 1:
        raise UnsupportedError(f"it writes to a tensor through {operator}")
    places = torch.arange(whole.numel(), device=whole.device).view(whole.shape)
    picked = view(laid_out(places, whole))
    if _may_overlap(picked):  # Of two values for one place, the stale one might win.
        raise UnsupportedError(f"it writes through {operator}, whose elements share memory")
    return whole.flatten().index_put([picked.flatten()], part.flatten()).view(whole.shape)


def _may_overlap(view: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride <= reach:
            return view.numel() > 0
        reach += stride * (size - 1)
    return False


def laid_out(values: Tensor, like: Tensor) -> Tensor:
    """With its axes in the order that `like` has them in memory, since views of it may follow."""
    order = sorted(range(like.ndim), key=like.stride, reverse=True)
    if values.permute(order).is_contiguous():
        return values
    return values.permute(order).contiguous().permute(sorted(order, key=order.__getitem__))
