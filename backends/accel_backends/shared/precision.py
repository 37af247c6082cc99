"""Which dtype a graph computes in. Its inputs and results keep theirs."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from accel.errors import UnsupportedError

from .decisions import is_decision
from .nodes import (
    ATTENTION,
    CAST,
    CONV,
    DECONV,
    HALF_DTYPES,
    LINEAR,
    aten,
    calls,
    cast,
    infer,
    is_fixed,
    is_foreign,
    may_alias,
    val,
)

_PRODUCTS = (CONV, DECONV, LINEAR, ATTENTION, aten.matmul.default, aten.bmm.default)
# These accumulate in fp32, or only move values, so a 16-bit input need not be widened for them.
_TAKE_16_BITS = {
    *(aten.group_norm, aten.silu, aten.gelu, aten.relu, aten.sigmoid, aten.mul),
    *(aten.cat, aten.upsample_nearest2d, aten.max_pool2d, aten.pad),
}
_PROMOTING = (aten.mul.Tensor, aten.cat.default)


def widen(graph: fx.Graph) -> None:
    """Compute in fp32 whatever the graph computes in 16 bits."""
    if not any(_dtype(node) in HALF_DTYPES for node in graph.nodes):
        return
    for node in calls(graph):
        reads_bits = node.target is aten.view.dtype
        if reads_bits and {val(node).dtype, val(node.args[0]).dtype} & {*HALF_DTYPES}:
            raise UnsupportedError("it reads the bits of a 16-bit tensor")
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _wider)  # type: ignore[misc]
        # Widening the rows that are looked up spares a copy of the table.
        if node.target not in (aten.embedding.default, CAST):
            for source in node.all_input_nodes:
                if _dtype(source) in HALF_DTYPES:
                    node.replace_input_with(source, cast(node, source, torch.float32))
        infer(node)


def narrow(graph: fx.Graph, dtype: torch.dtype) -> None:
    """Autocast, spelt out: products in `dtype`, and sums such as the residual stream in fp32."""
    wide = {node for node in graph.nodes if _dtype(node) == torch.float32}
    deciding = _deciding(graph)
    for node in calls(graph):
        if not is_fixed(node):
            for source in filter(wide.__contains__, node.all_input_nodes):
                if wanted := _wanted(node, source, torch.float32 if node in deciding else dtype):
                    node.replace_input_with(source, cast(node, source, wanted))
            infer(node)


def _deciding(graph: fx.Graph) -> set[fx.Node]:
    """What a comparison, a rounding or an index reads, back to the nearest products."""
    found: set[fx.Node] = set()
    for node in reversed(list(calls(graph))):
        source = node.args[0] if node.target is operator.getitem else node
        name, mode = str(getattr(source, "target", "")), node.kwargs.get("rounding_mode")
        decides = (dtype := _dtype(node)) and is_decision(name, _is_float(dtype), mode)
        if decides or (node in found and node.target not in _PRODUCTS):
            found.update(x for x in node.all_input_nodes if _is_float(_dtype(x) or torch.float32))
    return found


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _wanted(node: fx.Node, source: fx.Node, dtype: torch.dtype) -> torch.dtype | None:
    masks = [x for x in node.all_input_nodes if x not in node.args[:3] and _dtype(x) != torch.bool]
    # Narrowing makes a mask's lowest value -inf, which empties a row that is all padding. On a GPU
    # the other operands must have the mask's dtype.
    if node.target is ATTENTION and masks and (source in masks or not val(node).is_cpu):
        return torch.float32
    if node.target in _PRODUCTS:
        return dtype
    is_view = may_alias(node) and not is_foreign(node) and _dtype(node) == torch.float32
    if node.target is CAST or is_view:
        return None
    takes_16_bits = getattr(node.target, "overloadpacket", None) in _TAKE_16_BITS
    # A norm's own weights may be wider than its input, but not narrower.
    may_be_narrow = takes_16_bits and (source is node.args[0] or node.target in _PROMOTING)
    return None if may_be_narrow else torch.float32


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _wider(argument: Any) -> Any:
    is_half = isinstance(argument, torch.dtype) and argument in HALF_DTYPES
    return torch.float32 if is_half else argument
