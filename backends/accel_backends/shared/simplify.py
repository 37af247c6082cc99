"""Fewer operators, each spelt one way, and none that cares how a tensor is laid out."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from accel.sizes import always_equal

from .nodes import (
    CONV,
    DECONV,
    LINEAR,
    arguments,
    aten,
    before,
    calls,
    cast,
    is_fixed,
    is_foreign,
    only_user,
    replace,
    val,
)


def simplify(graph: fx.Graph) -> None:
    for node in calls(graph):
        rule = _RULES.get(getattr(node.target, "overloadpacket", node.target))
        if rule and (simpler := rule(node)):
            replace(node, simpler)


def merge_duplicates(graph: fx.Graph) -> None:
    seen: dict[Any, fx.Node] = {}
    for node in calls(graph):
        if not is_foreign(node):
            # By text, since 1, 1.0 and True are equal in Python.
            first = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _unchanged(node: Any) -> fx.Node:
    return node.args[0]


def _conversion(node: Any) -> fx.Node:
    return cast(node, node.args[0], val(node).dtype)


def _reshape(node: Any) -> fx.Node | None:
    source, result = node.args[0], val(node)
    if val(source).dtype != result.dtype:  # A view of the bits.
        return None
    if always_equal(val(source).shape, result.shape):
        return source
    if source.target is aten.reshape.default:
        source = source.args[0]
    return before(node, aten.reshape.default, source, list(result.shape))


def _same_shape(node: Any) -> fx.Node | None:
    return node.args[0] if always_equal(val(node.args[0]).shape, val(node).shape) else None


def _padding(node: Any) -> fx.Node | None:
    return None if any(node.args[1]) else node.args[0]


def _arithmetic(node: Any) -> fx.Node | None:
    """Adding 0 and multiplying by 1 are dropped, and a linear layer takes in a bias after it."""
    x, other = node.args[:2]
    if node.kwargs or node.args[2:] or not isinstance(x, fx.Node):
        return None
    if val(x).dtype != val(node).dtype:
        return None
    if other == (1 if node.target.overloadpacket in (aten.mul, aten.div) else 0):
        return x
    is_sum = node.target is aten.add.Tensor and x.target is LINEAR and only_user(x)
    if is_sum and not arguments(x)["bias"] and is_bias(other, x) and val(x.args[1]).ndim == 2:
        return before(node, LINEAR, *x.args[:2], cast(node, other, val(x).dtype))
    return None


def is_bias(node: Any, product: fx.Node) -> bool:
    """Whether it is fixed, with one value for each of the product's columns."""
    is_constant = isinstance(node, fx.Node) and is_fixed(node)
    return is_constant and val(node).shape == val(product).shape[-1:]


def _part(node: Any) -> fx.Node | None:
    whole, index = node.args
    if whole.target is aten.unbind.int:
        return before(node, aten.select.int, whole.args[0], arguments(whole)["dim"], index)
    if getattr(whole.target, "overloadpacket", None) not in _SPLITS:
        return None
    dim = arguments(whole)["dim"]
    start = sum(part.shape[dim] for part in val(whole)[:index])
    return before(node, aten.slice.Tensor, whole.args[0], dim, start, start + val(node).shape[dim])


def _copy(node: Any) -> fx.Node | None:
    """What an assignment to a slice leaves, once the graph is functional."""
    source = node.args[1]
    is_whole = isinstance(source, fx.Node) and val(source).shape == val(node).shape
    is_real = is_whole and not (val(source).is_complex() or val(node).is_complex())
    return cast(node, source, val(node).dtype) if is_real else None


def _scatter(node: Any) -> fx.Node | None:
    """Assigning to adjacent places is a concatenation."""
    given = arguments(node)
    whole, dim, size = given["input"], given["dim"], val(node).shape[given["dim"]]
    start, end, step = slice(given["start"], given["end"], given["step"]).indices(size)
    if step != 1 or start >= end:
        return None
    head = [before(node, aten.slice.Tensor, whole, dim, 0, start)] if start else []
    tail = [before(node, aten.slice.Tensor, whole, dim, end, size)] if end < size else []
    parts = [*head, cast(node, given["src"], val(node).dtype), *tail]
    return before(node, aten.cat.default, parts, dim) if head or tail else parts[0]


def _product(node: Any) -> fx.Node | None:
    """A product with a fixed matrix is a linear layer, as in GPT-2."""
    addend, x, matrix = (None, *node.args)[-3:]
    if node.kwargs or node.target._overloadname != "default":
        return None
    if not is_fixed(matrix) or val(matrix).ndim != 2:
        return None
    bias = addend if is_bias(addend, node) else None
    layer = before(node, LINEAR, x, before(node, aten.t.default, matrix), bias)
    return layer if bias is addend else before(node, aten.add.Tensor, layer, addend)


def _convolution(node: Any) -> fx.Node | None:
    x, weight, bias, stride, padding, dilation, transposed, extra, groups = node.args
    if val(weight).ndim != 4:
        return None
    if transposed:
        return before(node, DECONV, x, weight, bias, stride, padding, extra, groups, dilation)
    return before(node, CONV, x, weight, bias, stride, padding, dilation, groups)


_SPLITS = (aten.chunk, aten.split, aten.split_with_sizes)
# A graph draws no random numbers, so any dropout in it is switched off.
_COPIES = (aten.alias, aten.clone, aten.contiguous, aten.detach, aten.dropout, aten.lift_fresh_copy)
_RULES: dict[Any, Callable[[fx.Node], fx.Node | None]] = {
    **dict.fromkeys(_COPIES, _unchanged),
    **dict.fromkeys((aten.to, aten._to_copy, aten.type_as), _conversion),
    **dict.fromkeys((aten.view, aten._unsafe_view, aten.reshape, aten.view_as), _reshape),
    **dict.fromkeys((aten.flatten, aten.unflatten), _reshape),
    **dict.fromkeys((aten.expand, aten.expand_as, aten.slice), _same_shape),
    **dict.fromkeys((aten.pad, aten.constant_pad_nd), _padding),
    **dict.fromkeys((aten.add, aten.sub, aten.mul, aten.div), _arithmetic),
    **dict.fromkeys((aten.addmm, aten.mm, aten.matmul), _product),
    aten.copy: _copy,
    aten.slice_scatter: _scatter,
    aten.convolution: _convolution,
    operator.getitem: _part,
}
