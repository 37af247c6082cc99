"""Split each normalisation into its statistics and pointwise operators, which can be fused."""

import math
from collections.abc import Callable

from ..ir import Emitter, Function, Module, Node, rewrite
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


def _normalize(emit: Emitter, node: Node, x: Node) -> Node:
    """A row's length is its root mean square times `root`."""
    root, attrs = math.sqrt(node.shape[-1]), {"epsilon": 0.0, "centred": False}
    both = emit.packed("row_statistics", [x], attrs, (*node.shape[:-1], 2))
    capped = emit.packed("clamp_max", [both], {"most": root / node.attrs["least"]}, both.shape)
    scaled = emit("multiply", x, emit.slice(capped, -1, 1, 2))
    return emit("multiply", scaled, emit.constant(1 / root))


_SPLITS: dict[str, Callable[..., Node]] = {
    "nn.group_norm": _group_norm,
    "nn.layer_norm": _row_norm,
    "nn.rms_norm": _row_norm,
    "normalize": _normalize,
}


def _rule(emit: Emitter, node: Node) -> Node | None:
    if node.op not in _SPLITS or node.args[0].fixed:
        return None
    return _SPLITS[node.op](emit, node, *(emit[arg] for arg in node.args))


def run(module: Module, state: BuildState) -> Module:
    return rewrite(Function(module), _rule)
