"""Drop operators that change nothing. Whatever depends only on weights is folded by the plan."""

import functools

import torch
import tvm

from ...runtime.library import OPERATORS
from ..ir import Emitter, Function, Node, rewrite
from ..state import BuildState
from .nhwc import REORDERED

_NEUTRAL = {"add": 0.0, "subtract": 0.0, "multiply": 1.0, "divide": 1.0}


def _masks_nothing(mask: Node) -> bool:
    """Under export, transformers spells out a mask even where there is no padding."""

    @functools.cache
    def value(node: Node) -> torch.Tensor | None:
        # Weights may change, and channels are not yet last, as the library needs them.
        if node.op in ("weight", *REORDERED):
            return None
        args = [value(arg) for arg in node.args]
        if any(arg is None for arg in args):
            return None
        return OPERATORS[node.op](*args, **node.attrs)

    known = value(mask) if mask.fixed else None
    return known is not None and not known.any()


def _rule(emit: Emitter, node: Node) -> Node | None:
    if node.op in _NEUTRAL:
        x, other = node.args
        if other.op == "constant" and other.attrs["value"] == _NEUTRAL[node.op]:
            return emit[x]
    if node.op == "broadcast_to" and node.shape == node.args[0].shape:
        return emit[node.args[0]]
    if node.op == "nn.pad" and not any(node.attrs["pad_width"]):
        return emit[node.args[0]]
    if node.op == "nn.attention_bias" and _masks_nothing(node.args[3]):
        return emit("nn.attention", *(emit[arg] for arg in node.args[:3]), **node.attrs)
    return None


def run(module: tvm.IRModule, state: BuildState) -> tvm.IRModule:
    return rewrite(Function(module), _rule)
