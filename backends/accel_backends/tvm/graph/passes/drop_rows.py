"""Compute only the rows that a later slice keeps, as of a classifier's token or a picture's.

The slice moves up through the operators that treat each row on its own, as far as that spares a
product.
"""

from typing import NamedTuple

from accel.sizes import always_equal, example

from ...tir.formula import OPERATORS
from ..ir import Emitter, Function, Module, Node, rewrite
from ..state import BuildState
from .patterns import is_dense

# Sparing a smaller share of the rows does not make up for the fusions that a slice prevents.
LEAST_DROPPED = 1 / 16


class _Rows(NamedTuple):
    axis: int
    begin: int
    end: int


def _is_product(node: Node) -> bool:
    return is_dense(node) or node.op.startswith("nn.attention")


def _needs(node: Node, rows: _Rows) -> list[_Rows | None] | None:
    """What those rows of a node take of each argument, with None for all of it."""
    if node.fixed or rows.axis == len(node.shape) - 1:
        return None
    if node.op in OPERATORS:
        axes = [rows.axis - len(node.shape) + len(arg.shape) for arg in node.args]
        return [
            rows._replace(axis=axis) if axis >= 0 and arg.shape[axis] > 1 else None
            for arg, axis in zip(node.args, axes, strict=True)
        ]
    if node.op in ("nn.layer_norm", "nn.rms_norm") or (
        is_dense(node) and len(node.args[1].shape) == 2
    ):
        return [rows, *[None] * len(node.args[1:])]
    if node.op.startswith("nn.attention") and rows.axis == 1:
        masks = [rows._replace(axis=2) if x.shape[2] > 1 else None for x in node.args[3:]]
        return [rows, None, None, *masks]
    if node.op == "reshape":
        is_kept = always_equal(node.args[0].shape[: rows.axis + 1], node.shape[: rows.axis + 1])
        return [rows] if is_kept else None
    if node.op == "strided_slice":
        return [rows] if node.attrs["axes"] == [len(node.shape) - 1] else None
    return (
        [rows] * len(node.args) if node.op == "concat" and node.attrs["axis"] != rows.axis else None
    )


def _sliced(node: Node) -> _Rows | None:
    if node.op != "strided_slice":
        return None
    rows = _Rows(*(node.attrs[name][0] for name in ("axes", "begin", "end")))
    most = example(node.args[0].shape[rows.axis]) * (1 - LEAST_DROPPED)
    return rows if rows.begin < rows.end and example(rows.end - rows.begin) <= most else None


def run(module: Module, state: BuildState) -> Module:
    function = Function(module)
    # The rows that all of a node's users take, if they agree.
    asked: dict[Node, _Rows | None] = dict.fromkeys(function.outputs)
    possible: dict[Node, tuple[_Rows, list[_Rows | None]]] = {}
    for node in reversed(function.nodes):
        rows = asked[node]
        needs = _needs(node, rows) if rows else None
        if rows and needs:
            possible[node] = rows, needs
        for arg, need in zip(node.args, needs or [_sliced(node)] * len(node.args), strict=True):
            earlier = asked.get(arg, need)
            asked[arg] = need if need and earlier and always_equal(need, earlier) else None
    if not any(map(_is_product, possible)):
        return module
    narrowed: set[Node] = set()

    def rule(emit: Emitter, node: Node) -> Node | None:
        follows = not narrowed.isdisjoint(node.args)
        if node not in possible:
            return emit[node.args[0]] if follows else None  # It is the slice.
        if not follows and not _is_product(node):
            return None
        narrowed.add(node)
        (axis, begin, end), needs = possible[node]
        args = [
            emit.slice(emit[arg], *need) if need and arg not in narrowed else emit[arg]
            for arg, need in zip(node.args, needs, strict=True)
        ]
        if node.op == "reshape":
            return emit.reshape(args[0], (*node.shape[:axis], end - begin, *node.shape[axis + 1 :]))
        return emit.like(node, args)

    return rewrite(function, rule)
