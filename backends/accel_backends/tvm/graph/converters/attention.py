"""Attention, over given keys or over a KV cache."""

import math

from ..ir import Emitter, Node
from .table import Call, Table

TABLE = Table()


def _additive(emit: Emitter, mask: Node) -> Node:
    return emit.packed("additive_mask", [mask], {}, mask.shape) if mask.dtype == "bool" else mask


@TABLE.converts("scaled_dot_product_attention")
def _attention(call: Call) -> Node | None:
    emit, (q, k, v) = call.emit, (call[name] for name in ("query", "key", "value"))
    if call["dropout_p"] or len(q.shape) != 4 or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return None
    mask = call["attn_mask"] and _additive(emit, call["attn_mask"])
    if call["is_causal"]:
        size = q.shape[2], k.shape[2]
        causal = _additive(emit, emit.packed("causal_mask", [], {"shape": size}, size, "bool"))
        mask = emit("add", mask, causal) if mask else causal
    args = [emit.permute(tensor, [0, 2, 1, 3]) for tensor in (q, k, v)]
    if mask is not None:
        shape = (1,) * (4 - len(mask.shape)) + mask.shape
        mask = emit.reshape(mask, shape)
        args.append(emit("broadcast_to", mask, shape=[*shape[:3], k.shape[2]]))
    scale = 1 / math.sqrt(q.shape[3]) if call["scale"] is None else call["scale"]
    op = "nn.attention" if mask is None else "nn.attention_bias"
    return emit.permute(emit(op, *args, scale=scale), [0, 2, 1, 3])


@TABLE.converts("accel.attend")
def _cached_attention(call: Call) -> Node:
    tensors = [call[name] for name in "qkv"]
    attrs = {name: call[name] for name in ("layer", "scale", "decoding")}
    return call.emit.packed("attend", tensors, attrs, call.shape)
