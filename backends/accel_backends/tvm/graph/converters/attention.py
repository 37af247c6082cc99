"""Attention, over given keys or over a KV cache."""

import math

from ....shared.matching import match
from ..ir import Emitter, Node
from .table import Call, Table

TABLE = Table()

_SWAPPED = (
    "concat as swapped",
    ("aten.neg.default", ("strided_slice as high", "x")),
    ("strided_slice as low", "x"),
)
_ROTARY = ("add", ("multiply", "x", "cos"), ("multiply", _SWAPPED, "sin"))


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
        full = [*shape[:3], k.shape[2]]
        args.append(mask if shape[3] == full[3] else emit("broadcast_to", mask, shape=full))
    scale = 1 / math.sqrt(q.shape[3]) if call["scale"] is None else call["scale"]
    op = "nn.attention" if mask is None else "nn.attention_bias"
    return emit.permute(emit(op, *args, scale=scale), [0, 2, 1, 3])


def _rotary(emit: Emitter, node: Node) -> Node | None:
    """Rotary embeddings of a (1, head, token, channel) tensor, read as (token, head, channel)."""
    found = match(("permute_dims", ("reshape", _ROTARY)), node)
    if not found or node.attrs["axes"] != [1, 0, 2] or node.shape[2] % 2:
        return None
    tokens, heads, size = node.shape
    halves = [{"axes": [3], "begin": [at], "end": [at + size // 2]} for at in (0, size // 2)]
    shapes = [(1, count, tokens, size) for count in (heads, 1, 1)]
    if [found["low"].attrs, found["high"].attrs] != halves or found["swapped"].attrs["axis"] != 3:
        return None
    if [found[name].shape for name in ("x", "cos", "sin")] != shapes:
        return None
    x, cos, sin = (
        emit.reshape(emit.permute(found[name], [0, 2, 1, 3]), (tokens, shape[1], size))
        for name, shape in zip(("x", "cos", "sin"), shapes, strict=True)
    )
    return emit.packed("rotary", [x, cos, sin], {}, node.shape)


@TABLE.converts("accel.attend")
def _cached_attention(call: Call) -> Node:
    tensors = [*(_rotary(call.emit, call[name]) or call[name] for name in "qk"), call["v"]]
    if (bias := call["bias"]) is not None:
        tensors.append(call.emit.reshape(bias, (1, *bias.shape)))
    attrs = {name: call[name] for name in ("layer", "scale", "decoding", "window", "cap")}
    return call.emit.packed("attend", tensors, attrs, call.shape)


@TABLE.converts("accel.cross_attend")
def _cross_attention(call: Call) -> Node:
    attrs = {name: value for name, value in call.named.items() if name != "q"}
    return call.emit.packed("cross_attend", [call.x], attrs, call.shape)
