"""Choose each product's arithmetic. Activations, sums and everything pointwise stay in fp32."""

import tvm

from ..ir import Emitter, Function, Node, rewrite
from .job import Job

# Text attends mostly to its first token, which leaves the other weights few of int16's steps.
# Attention over this few keys is cheap anyway.
MAX_FP32_KEYS = 256


def _suits_int16(node: Node) -> bool:
    if node.op == "layer":
        return True
    _, keys, _, *mask = node.args
    return not mask and keys.shape[1] > MAX_FP32_KEYS


def run(module: tvm.IRModule, job: Job) -> tvm.IRModule:
    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.op not in ("layer", "attention"):
            return None
        reduced = job.precision == "auto" and _suits_int16(node)
        return emit.like(node, arithmetic="int16" if reduced else "fp32")

    return rewrite(Function(module), rule)
