"""Join dense layers that read the same input, such as Q, K and V, into one wider product."""

from collections import defaultdict

import tvm

from ..ir import Emitter, Function, Node, rewrite
from ..state import BuildState
from .patterns import bias_addition, is_dense

# Joined weights exist in fp32 while they are packed, so their size is bounded.
MAX_WEIGHTS = 32 * 2**20


def _groups(function: Function) -> list[list[Node]]:
    by_input: dict[tuple[Node, bool], list[list[Node]]] = defaultdict(lambda: [[]])
    for node in filter(is_dense, function.nodes):
        groups = by_input[node.args[0], bias_addition(node) is not None]
        columns = sum(member.shape[-1] for member in (*groups[-1], node))
        if columns * node.args[0].shape[-1] > MAX_WEIGHTS:
            groups.append([])
        groups[-1].append(node)
    return [group for groups in by_input.values() for group in groups if len(group) > 1]


def _early(emit: Emitter, fixed: Node) -> Node:
    """Emit a fixed value now, though it may stand later in the function."""
    if fixed.op not in ("weight", "constant") and fixed not in emit.renewed:
        emit.renewed[fixed] = emit.like(fixed, [_early(emit, arg) for arg in fixed.args])
    return emit[fixed]


def _combine(emit: Emitter, group: list[Node]) -> dict[Node, Node]:
    """Emit the joined layer, and return what replaces each member's result."""
    rows = [emit.permute(_early(emit, node.args[1]), [1, 0]) for node in group]
    weight = emit.permute(emit("concat", *rows, axis=0), [1, 0])
    joined = emit("matmul", emit[group[0].args[0]], weight)
    results = [bias_addition(node) or node for node in group]
    if results != group:
        biases = [_early(emit, result.args[1]) for result in results]
        joined = emit("add", joined, emit("concat", *biases, axis=0))
    replacements, begin = {}, 0
    for result in results:
        replacements[result] = emit.slice(joined, -1, begin, begin + result.shape[-1])
        begin += result.shape[-1]
    return replacements


def run(module: tvm.IRModule, state: BuildState) -> tvm.IRModule:
    function = Function(module)
    led_by = {group[0]: group for group in _groups(function)} if state.has_kernels else {}
    replacements: dict[Node, Node] = {}

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node in led_by:
            replacements.update(_combine(emit, led_by[node]))
        return replacements.get(node) or emit.renewed.get(node)

    return rewrite(function, rule)
