"""Normalisations."""

from ..ir import Node
from .table import Call, Table

TABLE = Table()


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
