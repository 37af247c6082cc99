"""Choose each product's arithmetic. Activations, sums and everything pointwise stay in fp32."""

import math

import tvm

from ..formats import GROUP_WORDS, VALUES_PER_WORD, Arithmetic
from ..ir import Emitter, Function, Node, rewrite
from ..kernels.winograd_tiles import fits
from .job import Job

# Text attends mostly to its first token, which leaves the other weights few of int16's steps.
# Attention over this few keys is cheap anyway.
MAX_FP32_KEYS = 256
# Packing takes a narrower layer's time. Such layers also often are a model's first and last.
MIN_INT8_WIDTH = 128


def _suits_int16(node: Node) -> bool:
    if node.op == "layer":
        return True
    _, keys, _, *mask = node.args
    return not mask and keys.shape[1] > MAX_FP32_KEYS


def _suits_int8(node: Node) -> bool:
    if node.op == "attention":
        return node.args[0].shape[3] <= GROUP_WORDS * VALUES_PER_WORD["int8"]
    columns, channels, *window = node.args[0].shape
    if (window, node.attrs.get("stride"), node.attrs.get("dilation")) == ([3, 3], [1, 1], [1, 1]):
        # F(4,3) is too inexact in int8, and as fast in int16 as F(2,3) is in int8.
        return not fits("f4", "int16", channels * columns, node.attrs["upsampled"])
    return min(columns, channels * math.prod(window)) >= MIN_INT8_WIDTH


def run(module: tvm.IRModule, job: Job) -> tvm.IRModule:
    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.op not in ("layer", "attention"):
            return None
        arithmetic: Arithmetic = "fp32"
        if job.precision != "fp32" and _suits_int16(node):
            arithmetic = "int8" if job.precision == "int8" and _suits_int8(node) else "int16"
        return emit.like(node, arithmetic=arithmetic)

    return rewrite(Function(module), rule)
