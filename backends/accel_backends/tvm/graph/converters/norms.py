"""Normalisations."""

from ..ir import Node
from .table import Call, Table

TABLE = Table()


def _affine(call: Call, size: int) -> tuple[Node, Node]:
    return (
        call["weight"] or call.filled((size,), 1.0),
        call.named.get("bias") or call.filled((size,), 0.0),
    )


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


@TABLE.converts("batch_norm", "_native_batch_norm_legit_no_training")
def _batch_norm(call: Call) -> Node | None:
    """With stored statistics it is a scale and a shift, which the layer before takes in."""
    if call.named.get("training") or call["running_mean"] is None:
        return None
    emit, (gain, bias) = call.emit, _affine(call, call.shape[1])
    variance = emit("add", call["running_var"], emit.constant(call["eps"]))
    scale = emit("divide", gain, emit.packed("sqrt", [variance], {}, variance.shape))
    shift = emit("subtract", bias, emit("multiply", call["running_mean"], scale))
    scale, shift = (
        emit.reshape(x, (*x.shape, *(1 for _ in call.shape[2:]))) for x in (scale, shift)
    )
    return emit("add", emit("multiply", call.x, scale), shift)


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
