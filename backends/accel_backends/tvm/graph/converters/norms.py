"""Normalisations."""

import math
from collections.abc import Callable

from ....shared.matching import Match, match
from ..ir import Node
from .table import Call, Table

TABLE = Table()

_LENGTH = ("aten.linalg_vector_norm.default as length", "x")
_FLOORED_LENGTH = ("broadcast_to", ("aten.clamp_min.default as floored", _LENGTH))
_MEAN_SQUARE = ("add", ("aten.mean.dim as mean", ("multiply", "x", "x")), "small")
_RMS_FACTORS = {
    "divide": ("aten.sqrt.default", _MEAN_SQUARE),
    "multiply": ("aten.rsqrt.default", _MEAN_SQUARE),
}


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


def spelled_out_norm(op: str, call: Call) -> Node | None:
    """A division or a product that ends a norm over any one axis, such as a clip's channels."""
    if op not in _RMS_FACTORS or not isinstance(call.x, Node) or call.x.dtype != call.dtype:
        return None
    if op == "divide" and (found := match(_FLOORED_LENGTH, call["other"])):
        return _unit_length(call, found) if found["x"] is call.x else None
    found = match(_RMS_FACTORS[op], call["other"])
    return _unit_mean_square(call, found) if found and found["x"] is call.x else None


def _unit_length(call: Call, found: Match) -> Node | None:
    """`functional.normalize`, which traces as x / max(|x|, least)."""
    (_, *how), (_, least) = (found[name].attrs["args"] for name in ("length", "floored"))
    if how[::2] != [2, True] or not 0 < least < math.inf:
        return None
    return _along(
        call, how[1], lambda x: call.emit.packed("normalize", [x], {"least": least}, x.shape)
    )


def _unit_mean_square(call: Call, found: Match) -> Node | None:
    _, axes, *kept = found["mean"].attrs["args"]
    if kept != [True] or found["small"].op != "constant":
        return None

    def norm(x: Node) -> Node:
        gain, _ = _affine(call, x.shape[-1])
        return call.emit("nn.rms_norm", x, gain, axes=[-1], epsilon=found["small"].attrs["value"])

    return _along(call, axes, norm)


def _along(call: Call, axes: list[int] | None, norm: Callable[[Node], Node]) -> Node | None:
    """Apply a norm of the last axis to another."""
    if not axes or axes[1:] or not call.shape:
        return None
    axis, last = axes[0] % len(call.shape), len(call.shape) - 1
    result = norm(call.emit.permute(call.x, [*range(axis), *range(axis + 1, last + 1), axis]))
    return call.emit.permute(result, [*range(axis), last, *range(axis, last)])
