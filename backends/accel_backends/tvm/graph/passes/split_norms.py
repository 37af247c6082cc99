"""Split each normalisation into its statistics and pointwise operators, which can be fused."""

import tvm

from ..ir import Emitter, Function, Node, rewrite
from ..state import BuildState


def _group_norm(emit: Emitter, node: Node, x: Node, *affine: Node) -> Node:
    batch, *pixels, channels = node.shape
    attrs = {"groups": node.attrs["num_groups"], "epsilon": node.attrs["epsilon"]}
    shape = (batch, *(1 for _ in pixels), 2 * channels)
    both = emit.packed("group_statistics", [x, *affine], attrs, shape)
    scale, shift = (emit.slice(both, -1, at, at + channels) for at in (0, channels))
    return emit("add", emit("multiply", x, scale), shift)


def _row_norm(emit: Emitter, node: Node, x: Node, gain: Node, bias: Node | None = None) -> Node:
    attrs = {"epsilon": node.attrs["epsilon"], "centred": node.op == "nn.layer_norm"}
    both = emit.packed("row_statistics", [x], attrs, (*node.shape[:-1], 2))
    if attrs["centred"]:
        x = emit("subtract", x, emit.slice(both, -1, 0, 1))
    scaled = emit("multiply", emit("multiply", x, emit.slice(both, -1, 1, 2)), gain)
    return emit("add", scaled, bias) if bias else scaled


def _rule(emit: Emitter, node: Node) -> Node | None:
    if not node.op.endswith("_norm") or node.args[0].fixed:
        return None
    args = [emit[arg] for arg in node.args]
    return (
        _group_norm(emit, node, *args)
        if node.op == "nn.group_norm"
        else _row_norm(emit, node, *args)
    )


def run(module: tvm.IRModule, state: BuildState) -> tvm.IRModule:
    return rewrite(Function(module), _rule)
