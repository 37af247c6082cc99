"""Cuts a graph into the pieces that Inductor compiles.

Inductor fuses nothing across a library call, so the graph is cut there. Pieces that compute the
same have one name, and are compiled once for all blocks, builds and models.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..shared import source
from ..shared.nodes import (
    aten,
    calls,
    dense_strides,
    describe,
    is_fixed,
    is_foreign,
    may_alias,
    shares_memory,
    val,
)

_FUSED = {
    getattr(aten, name)
    for name in (  # noqa: SIM905
        "_to_copy cat stack pad constant_pad_nd repeat flip roll where masked_fill tril triu "
        "group_norm layer_norm rms_norm batch_norm _native_batch_norm_legit_no_training "
        "native_group_norm native_layer_norm softmax _softmax log_softmax sum mean var var_mean "
        "amax amin linalg_vector_norm gelu silu mish hardtanh hardswish leaky_relu relu6 rsub "
        "upsample_nearest2d max_pool2d avg_pool2d adaptive_avg_pool2d pixel_shuffle"
    ).split()
}
# On integers these can raise, as can any lookup by index, and a generated kernel must not.
_DIVISIONS = {aten.div, aten.pow}
# Inductor rounds the quotient first, so that 1.0 // 0.1 is 10, where PyTorch gives 9.
_WHOLE_DIVISIONS = {aten.floor_divide, aten.remainder, aten.fmod}


@dataclass(frozen=True)
class Piece:
    """`source` defines `run`. `inputs` and `results` give the layouts of its tensors."""

    source: str
    inputs: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # Shape, strides and dtype.
    results: list[tuple[int, ...]]  # Strides.
    largest: int  # The most elements in any of its tensors.
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)  # Of 1 / integers.

    @property
    def name(self) -> str:
        return f"piece_{hashlib.sha256(repr(self).encode()).hexdigest()[:24]}"


def cut(graph: fx.Graph, leaders: Collection[Any]) -> dict[str, Piece]:
    """Replace fusible nodes by calls of pieces. A product in `leaders` starts a piece of its own.

    Nodes wait until something that cannot be fused needs them, so that each piece is as large as
    it can be.
    """
    pieces: dict[str, Piece] = {}
    waiting: dict[fx.Node, None] = {}
    for node in [*calls(graph), graph.output_node()]:
        if is_fixed(node):
            continue
        if _is_fusible(node, waiting):
            waiting[node] = None
            continue
        group = [*_take(node.all_input_nodes, waiting)]
        if group:
            piece = _outline(sorted(group), node)
            pieces[piece.name] = piece
        if node.target in leaders:
            waiting[node] = None
    return pieces


def _is_fusible(node: fx.Node, waiting: Collection[fx.Node]) -> bool:
    if node.target is operator.getitem:
        return node.args[0] in waiting
    if not isinstance(node.target, torch._ops.OpOverload) or is_foreign(node):
        return False
    values = [val(each) for each in (node, *node.all_input_nodes)]
    tensors = [value for value in values if torch.is_tensor(value)]
    if any(value.is_complex() or not value.numel() for value in tensors):
        return False
    if may_alias(node):
        return len(tensors) == len(values) and node.target is not aten.view.dtype
    packet = node.target.overloadpacket
    if packet in _WHOLE_DIVISIONS or node.kwargs.get("rounding_mode"):
        return False
    if packet in _DIVISIONS:
        return values[0].is_floating_point()
    return packet in _FUSED or torch.Tag.pointwise in node.target.tags


def _take(needed: Iterable[fx.Node], waiting: dict[fx.Node, None]) -> Iterable[fx.Node]:
    """Remove what is connected to `needed` from `waiting`, and yield the parts that do any work."""
    for start in needed:
        part, edge = [], [start]
        while edge:
            if (node := edge.pop()) in waiting:
                del waiting[node]
                part.append(node)
                edge += [*node.all_input_nodes, *node.users]
        if not all(map(shares_memory, part)):
            yield from part


def _outline(group: list[fx.Node], place: fx.Node) -> Piece:
    graph, members = place.graph, set(group)
    inputs = [
        *{each: None for node in group for each in node.all_input_nodes if each not in members}
    ]
    results = [node for node in group if not members.issuperset(node.users)]
    values = [val(node) for node in (*inputs, *group)]
    piece = Piece(
        source.write(inputs, group, results),
        [(tuple(val(x).shape), dense_strides(val(x)), val(x).dtype) for x in inputs],
        [dense_strides(val(node)) for node in results],
        max(value.numel() for value in values if torch.is_tensor(value)),
    )
    with graph.inserting_before(place):
        call = graph.call_function(operator.call, tuple(inputs))
        call.target = piece.name
        describe(call, None)
        for index, (node, strides) in enumerate(zip(results, piece.results, strict=True)):
            result = graph.call_function(operator.getitem, (call, index))
            describe(result, val(node).new_empty_strided(val(node).shape, strides))
            node.replace_all_uses_with(result)
    for node in reversed(group):
        graph.erase_node(node)
    return piece
