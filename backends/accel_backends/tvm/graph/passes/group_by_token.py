"""View (batch, token, head, channel) as (batch * token, head, channel) in pointwise operators.

Kernels see three axes, and join all the middle ones. That would need a copy of a query that is
part of a wider product, and could not broadcast a rotary table over the heads.
"""

import math

from ...tir.formula import OPERATORS, SWAP_PAIRS
from ..ir import Emitter, Function, Module, Node, rewrite
from ..state import BuildState
from .patterns import with_rank
from .pointwise_groups import is_pointwise

_NORMS = ("nn.rms_norm", "nn.layer_norm")


def _splits_heads(node: Node) -> bool:
    """Whether it is a reshape that cuts the last axis in two."""
    return node.op == "reshape" and node.args[0].shape[-1:] == (math.prod(node.shape[2:]),)


def _by_token(emit: Emitter, x: Node, batch: int, tokens: int) -> Node:
    if not x.shape:
        return x
    shape = with_rank(x.shape, 4)
    if shape[:2] not in ((1, 1), (batch, tokens)):
        x = emit("broadcast_to", emit.reshape(x, shape), shape=[batch, tokens, *shape[2:]])
    return emit.reshape(x, (math.prod(with_rank(x.shape, 4)[:2]), *shape[2:]))


def run(module: Module, state: BuildState) -> Module:
    grouped: set[Node] = set()

    def is_wanted(node: Node) -> bool:
        if node.op in _NORMS:
            return _splits_heads(node.args[0]) and node.shape[2] > 1
        if node.op not in (*OPERATORS, SWAP_PAIRS):
            return False
        # Anything else would be copied at its full size.
        shapes = [with_rank(arg.shape, 4) for arg in node.args]
        if any(x[2] > 1 and x[:2] not in ((1, 1), node.shape[:2]) for x in shapes):
            return False
        follows = any(arg in grouped and arg.shape == node.shape for arg in node.args)
        return follows or node.op == SWAP_PAIRS or not is_pointwise(node)

    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.fixed or node.dtype != "float32" or len(node.shape) != 4 or not is_wanted(node):
            return None
        grouped.add(node)
        count = 1 if node.op in _NORMS else len(node.args)
        args = [emit[arg] for arg in node.args]
        args[:count] = [_by_token(emit, arg, *node.shape[:2]) for arg in args[:count]]
        if node.op == SWAP_PAIRS:
            result = emit.packed(SWAP_PAIRS, args, {}, args[0].shape)
        else:
            result = emit.like(node, args)
        return emit.reshape(result, node.shape)

    return rewrite(Function(module), rule)
