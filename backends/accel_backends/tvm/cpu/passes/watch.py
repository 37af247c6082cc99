"""Say which layers move, and to which form, when each step's tally is over the error bound.

A product answers for itself. A norm or a difference that cancels most of a value magnifies the
noise of the products before it, and so answers for those. Where no kernel of ours does the
cancelling, a step from `runtime/cancellation.py` is added to watch it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....shared.matching import match
from ...graph.ir import Emitter, Function, Module, Node, rewrite
from ...graph.passes.patterns import (
    PRODUCTS,
    STATISTICS,
    formula_operands,
    origin,
    sources,
    suits_winograd,
)
from ..bound import FORMS, TALLY_SIZE, most_magnified, next_form
from ..state import CpuState

# The shift of a batch norm with stored statistics, as `fold_batch_norms` writes it.
_SCALE = ("divide", "gain", ("aten.sqrt.default", "variance"))
_STORED = ("subtract", "bias", ("multiply", "mean", _SCALE))
_FORMULAS = {"layer": ("prologue", "epilogue"), "pointwise": ("formula",)}
_VARIANCES = ("var", "std", "var_mean", "std_mean")


@dataclass(frozen=True)
class _Cancellation:
    """`values` carry the noise. With no `op`, the node's own kernel keeps the tally."""

    kind: str
    values: Sequence[Node]
    op: str | None = None
    args: Sequence[Node] = ()
    attrs: dict[str, Any] = field(default_factory=dict)


def _differences(node: Node) -> Iterator[Sequence[Node]]:
    """Those of values in memory. A product's own judge sees the ones in its epilogue."""
    if node.op == "subtract":
        yield node.args
    for formula in _FORMULAS.get(node.op, ()):
        operands = formula_operands(node, formula)
        for kind, *args in node.attrs[formula]:
            if kind == "subtract" and all(at in operands for at in args):
                yield [operands[at] for at in args]


def _centring(node: Node) -> dict[str, Any] | None:
    """How one of PyTorch's operators takes a mean away, if it does."""
    if not node.args or node.args[0].dtype != "float32" or 0 in node.args[0].shape:
        return None
    name, args, rank = node.attrs["op"].split(".")[1], node.attrs["args"], len(node.args[0].shape)
    if name in _VARIANCES:
        axes = args[1] if args[1:] and isinstance(args[1], list) else []
        return {"axes": axes or list(range(rank)), "epsilon": 0.0}
    if not name.endswith("_norm") and not name.startswith("_native_batch_norm"):
        return None
    # Each of these has its epsilon as its last float, and leaves out one that is the default.
    floats = [arg for arg in args if isinstance(arg, float)]
    form = {"epsilon": floats[-1] if floats else 1e-5}
    if "layer_norm" in name:
        return form | {"axes": list(range(rank - len(args[1]), rank))}
    if "instance_norm" in name:
        return form | {"axes": list(range(2, rank))}
    if "batch_norm" in name:
        return form | {"axes": [0, *range(2, rank)]}
    return form | {"axes": [2], "groups": args[1]} if name == "group_norm" else None


def _cancellations(node: Node) -> Iterator[_Cancellation]:
    if node.op in STATISTICS and node.attrs.get("centred", True):
        yield _Cancellation(node.op, [origin(node.args[0])])
    if node.op == "torch" and (how := _centring(node)):
        x = node.args[0]
        yield _Cancellation(node.attrs["op"], [origin(x)], "watch_centring", [x], how)
    for pair in _differences(node):
        values = [origin(each) for each in pair]
        if not any(each.op in STATISTICS for each in values):
            yield _Cancellation("difference", values, "watch_difference", pair)
    for arg in node.args:
        if arg.fixed and (found := match(_STORED, origin(arg))):
            yield _Cancellation(
                "stored", [node], "watch_stored", [found["mean"], found["variance"]]
            )


def _can_move(node: Node) -> bool:
    if node.op not in PRODUCTS:
        return False
    form = node.attrs["form"]
    return form != FORMS[-1] and (form != "fp32" or suits_winograd(node))


def _moves(products: Sequence[Node]) -> dict[str, str]:
    return {name: next_form(x.attrs["form"]) for x in products for name in x.attrs["names"]}


def _to_blame(values: Sequence[Node], covered: set[Node]) -> list[Node]:
    """The least exact products before `values`, back to those that a like watch covers."""
    found, waiting, seen = [], list(values), set(values)
    while waiting:
        node = waiting.pop()
        if _can_move(node):
            found.append(node)
        fresh = [each for each in sources(node) if each not in seen and each not in covered]
        waiting += fresh
        seen.update(fresh)
    least = min((FORMS.index(node.attrs["form"]) for node in found), default=0)
    return [node for node in found if node.attrs["form"] == FORMS[least]]


def run(module: Module, state: CpuState) -> Module:
    function = Function(module)
    cancellations = {x: list(_cancellations(x)) for x in function.nodes if not x.fixed}
    covered: dict[str, set[Node]] = defaultdict(set)
    for each in (each for found in cancellations.values() for each in found):
        covered[each.kind].update(each.values)

    def rule(emit: Emitter, node: Node) -> Node | None:
        own: dict[str, Any] = {"moves": _moves([node])} if _can_move(node) else {}
        for each in cancellations.get(node, ()):
            if blamed := _to_blame(each.values, covered[each.kind]):
                most = most_magnified(state.precision, blamed[0].attrs["form"])
                attrs = {"moves": _moves(blamed), "most_magnified": most}
                if each.op:
                    args = [emit[arg] for arg in each.args]
                    tally = emit.packed(each.op, args, each.attrs | attrs, (TALLY_SIZE,), "float64")
                    emit.kept.append(tally)
                else:
                    own = attrs
        return emit.like(node, **own)

    return rewrite(function, rule)
