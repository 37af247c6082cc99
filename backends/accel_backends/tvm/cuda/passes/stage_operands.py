"""Give each product operands that can be copied straight into shared memory.

A prologue would be worked out again for every tap and every tile of columns, so it becomes a
kernel of its own. That kernel also pads the channels to whole chunks.
"""

import math

from ...graph.ir import Emitter, Function, Module, Node, rewrite
from ...graph.state import BuildState
from ...runtime.layout import round_up
from ...tir.formula import Formula
from ..kernels.attention import supports
from ..kernels.thread import VECTOR


def _layer(emit: Emitter, node: Node, weight: Node, *operands: Node) -> Node:
    attrs = dict(node.attrs)
    prologue = Formula.from_json("x", attrs.pop("prologue"))
    before, after = operands[: len(prologue.operands)], operands[len(prologue.operands) :]
    channels = round_up(weight.shape[1], VECTOR)
    source, zeros = before[0], channels - weight.shape[1]
    if len(prologue.steps) > 1 or zeros:
        shape = node.shape[0], math.prod(attrs["in_size"]), channels
        source = emit.packed(
            "pointwise", before, {"formula": prologue.steps, "zeros": zeros}, shape
        )
    weight = emit.permute(weight, [0, 2, 3, 1])
    if zeros:
        weight = emit("nn.pad", weight, pad_width=[0] * 7 + [zeros])
    return emit.packed("layer", [weight, source, *after], attrs, node.shape)


def _rule(emit: Emitter, node: Node) -> Node | None:
    args = [emit[arg] for arg in node.args]
    if node.op == "layer":
        return _layer(emit, node, *args)
    if node.op == "attention" and not supports(args[0].shape[3], args[2].shape[3]):
        return emit(
            "nn.attention_bias" if args[3:] else "nn.attention", *args, scale=node.attrs["scale"]
        )
    return None


def run(module: Module, state: BuildState) -> Module:
    return rewrite(Function(module), _rule)
