"""Casts, views and concatenation, which compute nothing."""

import torch

from ...runtime.dtypes import COMPLEX
from ..ir import Node
from .table import Call, Table

TABLE = Table()
# Each part of a concatenation is a step of its own.
MAX_COPIES = 4


def _unwidened(call: Call, x: Node) -> Node | None:
    """The same view of the fp32 values that it was cast from, if it was."""
    if x.op == "astype":
        return x.args[0] if x.args[0].dtype == "float32" else None
    source = _unwidened(call, x.args[0]) if x.op in ("reshape", "permute_dims") else None
    return source and call.emit(x.op, source, **x.attrs)


@TABLE.converts("_to_copy", any_dtype=True)
def _cast(call: Call) -> Node | None:
    if call.x.dtype != call.dtype and COMPLEX.keys() & {call.x.dtype, call.dtype}:
        return None
    if (call.x.dtype, call.dtype) == ("float64", "float32") and (
        narrow := _unwidened(call, call.x)
    ):
        return narrow
    return call.emit.cast(call.x, call.dtype)


@TABLE.converts("reshape", "squeeze", "unsqueeze", any_dtype=True)
def _reshape(call: Call) -> Node:
    return call.emit.reshape(call.x, call.shape)


@TABLE.converts("expand", "expand_as", any_dtype=True)
def _expand(call: Call) -> Node:
    return call.emit("broadcast_to", call.x, shape=list(call.shape))


@TABLE.converts("permute", "t", "mT", "transpose", "movedim", any_dtype=True)
def _permute(call: Call) -> Node:
    # Each of the probe's sizes is its axis's number, so the result's shape is the order of axes.
    probe = torch.empty(list(range(len(call.shape))), device="meta")
    return call.emit.permute(call.x, call.target(probe, *[*call.named.values()][1:]).shape)


@TABLE.converts("slice", any_dtype=True)
def _slice(call: Call) -> Node | None:
    if call["step"] != 1:
        return None
    axis, start = call["dim"], call["start"] or 0
    begin = start if start >= 0 else max(start + call.x.shape[axis], 0)
    return call.emit.slice(call.x, axis, begin, begin + call.shape[axis])


@TABLE.converts("select", any_dtype=True)
def _select(call: Call) -> Node:
    at = call["index"] % call.x.shape[call["dim"]]
    return call.emit.reshape(call.emit.slice(call.x, call["dim"], at, at + 1), call.shape)


def _joined(call: Call, parts: list[Node]) -> Node:
    parts, axis = [call.emit.cast(part, call.dtype) for part in parts], call["dim"]
    return call.emit("concat", *parts, axis=axis % len(call.shape)) if parts[1:] else parts[0]


@TABLE.converts("cat", "concat", "concatenate")
def _concatenate(call: Call) -> Node:
    return _joined(call, [part for part in call["tensors"] if all(part.shape)])


@TABLE.converts("stack")
def _stack(call: Call) -> Node | None:
    shape = list(call.shape)
    shape[call["dim"]] = 1
    if call["dim"] % len(shape) == len(shape) - 1:  # PyTorch interleaves faster than copies do.
        return None
    return _joined(call, [call.emit.reshape(part, shape) for part in call["tensors"]])


@TABLE.converts("repeat")
def _repeat(call: Call) -> Node | None:
    """Along one axis, as of a clip's first frame."""
    repeated = [(axis, count) for axis, count in enumerate(call["repeats"]) if count > 1]
    if len(call.shape) != len(call.x.shape) or repeated[1:]:
        return None
    if not repeated:
        return call.x
    [(axis, count)] = repeated
    return call.emit("concat", *[call.x] * count, axis=axis) if count <= MAX_COPIES else None
