"""Mark the products that feed a comparison, a rounding or an index, which get the exact form.

Whole numbers and zeros then come out as in eager. Zeros also pass through a layer that has no
bias, so the marks go on through a chain of those.
"""

from ....shared.decisions import is_decision
from ...runtime.dtypes import COMPLEX
from ..ir import Function, Module, Node, rewrite
from ..state import BuildState
from .patterns import PRODUCTS, STATISTICS, formula_operands, origin, sources


def _is_float(node: Node) -> bool:
    return node.dtype.startswith("float") or node.dtype in COMPLEX


def _decides(node: Node) -> bool:
    if node.op == "astype":
        return not _is_float(node)
    if node.op != "torch":
        return False
    return is_decision(node.attrs["op"], _is_float(node), node.attrs["kwargs"].get("rounding_mode"))


def _keeps_zeros(node: Node) -> bool:
    if node.op == "attention" or any(each.op in STATISTICS for each in sources(node)):
        return False
    steps = node.attrs["epilogue"] if node.op == "layer" else []
    operands = formula_operands(node, "epilogue") if steps else {}
    added = (at for kind, *args in steps if kind in ("add", "subtract") for at in args)
    return not any(at in operands and operands[at].fixed for at in added)


def _deciding(function: Function) -> set[Node]:
    # What a decision reads with no product between, and what it reads through one.
    near: set[Node] = set()
    far: set[Node] = set()
    found = set()
    for node in reversed(function.nodes):
        floats = list(filter(_is_float, sources(node)))
        if _decides(node) or (node in near and node.op not in PRODUCTS):
            near.update(floats)
        elif node in near or (node in far and _keeps_zeros(node)):
            if node.op in PRODUCTS:
                found.add(node)
            if node.op == "layer" and node in near:
                near.update(map(origin, formula_operands(node, "epilogue").values()))
            if _keeps_zeros(node):
                far.update(floats)
    return found


def run(module: Module, state: BuildState) -> Module:
    function = Function(module)
    if not (found := _deciding(function)):
        return module
    return rewrite(function, lambda emit, x: emit.like(x, decides=True) if x in found else None)
