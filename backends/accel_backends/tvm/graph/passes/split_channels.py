"""Take apart a concatenation that only reorders channels, as half-split rotary embeddings have.

The pointwise operators after it are then done for each part, which is read where it lies. So
x cos + concat(-high, low) sin becomes concat(low cos - high sin, high cos + low sin).
"""

import itertools

from ...tir.formula import OPERATORS
from ..ir import Emitter, Function, Module, Node, rewrite
from ..state import BuildState

# A value, and whether it is yet to be negated.
_Piece = tuple[Node, bool]


def _signed(node: Node) -> _Piece:
    return (node.args[0], True) if node.target == "aten.neg.default" else (node, False)


def _joins_channels(node: Node) -> bool:
    is_live = not node.fixed and node.dtype == "float32"
    return is_live and node.op == "concat" and node.attrs["axis"] == len(node.shape) - 1


def _reorders(node: Node) -> bool:
    values = (_signed(arg)[0] for arg in node.args)
    parts = [x.args[0] if x.op == "reshape" else x for x in values]  # As `unbind` gives them.
    return all(x.op == "strided_slice" and x.args[0] is parts[0].args[0] for x in parts)


def _is_private(node: Node, user: Node) -> bool:
    return node.only_user is user and node.shape == user.shape and not node.fixed


def _settled(emit: Emitter, piece: _Piece) -> Node:
    return emit("multiply", piece[0], emit.constant(-1.0)) if piece[1] else piece[0]


def run(module: Module, state: BuildState) -> Module:
    function, pieces = Function(module), dict[Node, list[_Piece]]()
    if not state.has_kernels or not any(
        _joins_channels(x) and _reorders(x) for x in function.nodes
    ):
        return module

    def columns(emit: Emitter, node: Node, user: Node, begin: int, end: int) -> Node:
        """Of an argument. One that is a product of its own is taken apart too, to be fused."""
        if node.shape[-1:] != user.shape[-1:]:
            return emit[node]
        if node.op == "multiply" and _is_private(node, user):
            return emit.like(node, [columns(emit, arg, node, begin, end) for arg in node.args])
        return emit.slice(emit[node], -1, begin, end)

    def apply(emit: Emitter, node: Node, split: Node) -> list[_Piece]:
        ends = list(itertools.accumulate(x.shape[-1] for x, _ in pieces[split]))
        results = []
        for piece, begin, end in zip(pieces[split], [0, *ends], ends, strict=False):
            # The sign comes after a product, so that it is applied in the product's layout.
            waits = node.op == "multiply"
            value = piece[0] if waits else _settled(emit, piece)
            args = [value if x is split else columns(emit, x, node, begin, end) for x in node.args]
            results.append((emit.like(node, args), waits and piece[1]))
        return results

    def rule(emit: Emitter, node: Node) -> Node | None:
        split = next((x for x in node.args if x in pieces and x.only_user is node), None)
        if _joins_channels(node) and _reorders(node):
            pieces[node] = [(emit[x], negated) for x, negated in map(_signed, node.args)]
            return None
        if split and _joins_channels(node):
            pieces[node] = [y for x in node.args for y in pieces.get(x, [(emit[x], False)])]
        elif split and node.op in OPERATORS and split.shape == node.shape:
            pieces[node] = apply(emit, node, split)
        else:
            return None
        parts = [_settled(emit, piece) for piece in pieces[node]]
        return emit("concat", *parts, axis=len(node.shape) - 1)

    return rewrite(function, rule)
