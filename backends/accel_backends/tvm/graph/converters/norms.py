"""Normalisations."""

import math

from ....shared.matching import match
from ..ir import Node
from .table import Call, Table

TABLE = Table()

_LENGTH = ("aten.linalg_vector_norm.default as length", "x")
_FLOORED_LENGTH = ("broadcast_to", ("aten.clamp_min.default as floored", _LENGTH))


def _affine(call: Call, size: int) -> list[Node]:
    emit = call.emit
    return [
        call.named.get(name) or emit("broadcast_to", emit.constant(default), shape=[size])
        for name, default in (("weight", 1.0), ("bias", 0.0))
    ]


@TABLE.converts("group_norm")
def _group_norm(call: Call) -> Node | None:
    if len(call.shape) < 3:
        return None
    return call.emit(
        "nn.group_norm",
        call.x,
        *_affine(call, call.shape[1]),
        num_groups=call["num_groups"],
        channel_axis=1,
        axes=list(range(2, len(call.shape))),
        epsilon=call["eps"],
    )


@TABLE.converts("layer_norm")
def _layer_norm(call: Call) -> Node | None:
    if len(call["normalized_shape"]) != 1:
        return None
    affine = _affine(call, call.shape[-1])
    return call.emit("nn.layer_norm", call.x, *affine, axes=[-1], epsilon=call["eps"])


@TABLE.converts("rms_norm")
def _rms_norm(call: Call) -> Node | None:
    if len(call["normalized_shape"]) != 1 or call["eps"] is None:
        return None
    gain, _ = _affine(call, call.shape[-1])
    return call.emit("nn.rms_norm", call.x, gain, axes=[-1], epsilon=call["eps"])


def normalize(call: Call) -> Node | None:
    """A division that is `functional.normalize`, which traces as x / max(|x|, least)."""
    found = match(_FLOORED_LENGTH, call["other"])
    if not found or found["x"] is not call.x or call.x.dtype != call.dtype:
        return None
    (_, *how), (_, least) = (found[name].attrs["args"] for name in ("length", "floored"))
    if how[::2] != [2, True] or len(how[1] or ()) != 1 or not 0 < least < math.inf:
        return None
    emit, axis, last = call.emit, how[1][0] % len(call.shape), len(call.shape) - 1
    x = emit.permute(call.x, [*range(axis), *range(axis + 1, last + 1), axis])
    normalized = emit.packed("normalize", [x], {"least": least}, x.shape)
    return emit.permute(normalized, [*range(axis), last, *range(axis, last)])
