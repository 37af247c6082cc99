"""Casts, views and concatenation, which compute nothing."""

import torch

from ...runtime.dtypes import COMPLEX
from ..ir import Node
from .table import Call, Table

TABLE = Table()


@TABLE.converts("_to_copy", any_dtype=True)
def _cast(call: Call) -> Node | None:
    if call.x.dtype != call.dtype and COMPLEX in (call.x.dtype, call.dtype):
        return None
    return call.emit.cast(call.x, call.dtype)


@TABLE.converts("reshape", "squeeze", "unsqueeze", any_dtype=True)
def _reshape(call: Call) -> Node:
    return call.emit.reshape(call.x, call.shape)


@TABLE.converts("expand", "expand_as", any_dtype=True)
def _expand(call: Call) -> Node:
    return call.emit("broadcast_to", call.x, shape=list(call.shape))


@TABLE.converts("permute", "t", "mT", "transpose", any_dtype=True)
def _permute(call: Call) -> Node:
    # Each of the probe's sizes is its axis's number, so the result's shape is the order of axes.
    probe = torch.empty(list(range(len(call.shape))), device="meta")
    return call.emit.permute(call.x, call.target(probe, *[*call.named.values()][1:]).shape)


@TABLE.converts("slice", any_dtype=True)
def _slice(call: Call) -> Node | None:
    begin, end, _ = slice(call["start"], call["end"]).indices(call.x.shape[call["dim"]])
    return call.emit.slice(call.x, call["dim"], begin, end) if call["step"] == 1 else None


@TABLE.converts("select", any_dtype=True)
def _select(call: Call) -> Node:
    at = call["index"] % call.x.shape[call["dim"]]
    return call.emit.reshape(call.emit.slice(call.x, call["dim"], at, at + 1), call.shape)


@TABLE.converts("cat")
def _concatenate(call: Call) -> Node:
    parts, axis = [call.emit.cast(part, call.dtype) for part in call["tensors"]], call["dim"]
    return call.emit("concat", *parts, axis=axis % len(call.shape)) if parts[1:] else parts[0]
