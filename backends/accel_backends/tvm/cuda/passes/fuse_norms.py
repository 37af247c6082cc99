"""Have the formula that applies a normalisation work out the statistics too, in one launch."""

from typing import Any

from ...graph.ir import Emitter, Function, Module, Node, rewrite
from ...graph.passes.patterns import STATISTICS, as_rows, formula_operands
from ...graph.state import BuildState
from ..kernels.norms import fits_a_block


def _statistic(operand: Node, user: Node) -> tuple[Node, int] | None:
    """The statistics of which `operand` is a half, and which half, if `user` can work them out."""
    piece = operand.args[0] if operand.op == "reshape" else operand
    both = piece.args[0] if piece.op == "strided_slice" else None
    if not both or both.op not in STATISTICS:
        return None
    batch, rows, columns = shape = as_rows(both.args[0].shape)
    by_group = both.op == "group_statistics"
    expected = (batch, 1, columns) if by_group else (batch, rows, 1)
    if (shape, operand.shape) != (as_rows(user.shape), expected):
        return None
    if by_group and not fits_a_block(shape, both.attrs["groups"]):
        return None
    return both, int(piece.attrs["begin"][0] > 0)


def _rule(emit: Emitter, node: Node) -> Node | None:
    if node.op != "pointwise" or node.attrs.get("zeros"):
        return None
    operands = formula_operands(node, "formula")
    found = {at: each for at, x in operands.items() if (each := _statistic(x, node))}
    if not found:
        return None
    statistics, _ = found[min(found)]
    steps: list[Any] = list(node.attrs["formula"])
    args: list[Node] = []
    for at, operand in operands.items():
        if at in found and found[at][0] is statistics:
            steps[at] = "product", found[at][1]
        else:
            steps[at] = "operand", len(args), *steps[at][2:]
            args.append(operand)
    args += statistics.args
    return emit.like(node, [emit[arg] for arg in args], formula=steps, norm=statistics.attrs)


def run(module: Module, state: BuildState) -> Module:
    return rewrite(Function(module), _rule)
