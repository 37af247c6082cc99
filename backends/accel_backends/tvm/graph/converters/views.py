"""Copies, casts, views and concatenation, which compute nothing."""

from itertools import accumulate

from ...runtime.dtypes import COMPLEX
from ..ir import Node
from .table import Call, Table

TABLE = Table()


@TABLE.converts("alias", "clone", "contiguous", "detach", "lift_fresh_copy", any_dtype=True)
@TABLE.converts("to", "_to_copy", "type_as", any_dtype=True)
def _copy(call: Call) -> Node | None:
    if call.x.dtype != call.dtype and COMPLEX in (call.x.dtype, call.dtype):
        return None
    return call.emit.cast(call.x, call.dtype)


@TABLE.converts("dropout", any_dtype=True)
def _dropout(call: Call) -> Node | None:
    return call.x if not call["train"] or call["p"] == 0 else None


@TABLE.converts("view", "reshape", "_unsafe_view", "flatten", "unflatten", any_dtype=True)
@TABLE.converts("squeeze", "unsqueeze", any_dtype=True)
def _reshape(call: Call) -> Node:
    return call.emit.reshape(call.x, call.shape)


@TABLE.converts("expand", "expand_as", any_dtype=True)
def _expand(call: Call) -> Node:
    if call.x.shape == call.shape:
        return call.x
    return call.emit("broadcast_to", call.x, shape=list(call.shape))


@TABLE.converts("permute", any_dtype=True)
def _permute(call: Call) -> Node:
    return call.emit.permute(call.x, [axis % len(call.shape) for axis in call["dims"]])


@TABLE.converts("t", any_dtype=True)
def _matrix_transpose(call: Call) -> Node:
    return call.emit.permute(call.x, range(len(call.shape))[::-1])


@TABLE.converts("mT", any_dtype=True)
def _batched_transpose(call: Call) -> Node:
    axes = list(range(len(call.shape)))
    return call.emit.permute(call.x, axes[:-2] + axes[-2:][::-1])


@TABLE.converts("transpose", any_dtype=True)
def _transpose(call: Call) -> Node:
    swap = {call.axis("dim0"): call.axis("dim1"), call.axis("dim1"): call.axis("dim0")}
    return call.emit.permute(call.x, [swap.get(axis, axis) for axis in range(len(call.shape))])


@TABLE.converts("slice", any_dtype=True)
def _slice(call: Call) -> Node | None:
    begin, end, _ = slice(call["start"], call["end"]).indices(call.x.shape[call.axis()])
    return call.emit.slice(call.x, call.axis(), begin, end) if call["step"] == 1 else None


@TABLE.converts("select", any_dtype=True)
def _select(call: Call) -> Node:
    at = call["index"] % call.x.shape[call.axis()]
    return call.emit.reshape(call.emit.slice(call.x, call.axis(), at, at + 1), call.shape)


@TABLE.converts("chunk", "split", "split_with_sizes", "unbind", any_dtype=True)
def _split(call: Call) -> list[Node]:
    axis = call.axis()
    sizes = [shape[axis] if len(shape) == len(call.x.shape) else 1 for shape in call.shapes]
    return [
        call.emit.reshape(call.emit.slice(call.x, axis, end - size, end), shape)
        for size, end, shape in zip(sizes, accumulate(sizes), call.shapes, strict=True)
    ]


@TABLE.converts("cat")
def _concatenate(call: Call) -> Node:
    parts = [call.emit.cast(part, call.dtype) for part in call["tensors"]]
    return (
        call.emit("concat", *parts, axis=call["dim"] % len(call.shape)) if parts[1:] else parts[0]
    )
