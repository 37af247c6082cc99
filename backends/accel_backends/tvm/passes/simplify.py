"""Drop operators that change nothing. Whatever depends only on weights is folded by the plan."""

import tvm

from ..ir import Emitter, Function, Node, rewrite
from .job import Job

_NEUTRAL = {"add": 0.0, "subtract": 0.0, "multiply": 1.0, "divide": 1.0}


def _rule(emit: Emitter, node: Node) -> Node | None:
    if node.op in _NEUTRAL:
        x, other = node.args
        if other.op == "constant" and other.attrs["value"] == _NEUTRAL[node.op]:
            return emit[x]
    if node.op == "broadcast_to" and node.shape == node.args[0].shape:
        return emit[node.args[0]]
    if node.op == "nn.pad" and not any(node.attrs["pad_width"]):
        return emit[node.args[0]]
    return None


def run(module: tvm.IRModule, job: Job) -> tvm.IRModule:
    return rewrite(Function(module), _rule)
