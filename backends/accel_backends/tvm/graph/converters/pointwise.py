"""Arithmetic and activations."""

import functools

from ...tir.formula import SWAP_PAIRS
from ..ir import Node
from .norms import spelled_out_norm
from .table import Call, Table

TABLE = Table()


def _pointwise(op: str, call: Call) -> Node | None:
    if call.named.get("alpha", 1) != 1 or call.named.get("rounding_mode"):
        return None
    given = [call.x, call["other"]] if "other" in call.named else [call.x]
    if not any(isinstance(arg, Node) for arg in given):
        return None
    if norm := spelled_out_norm(op, call):
        return norm
    if call.named.get("approximate") == "tanh":
        op = "nn.gelu_tanh"
    return call.emit(
        op,
        *(
            call.emit.cast(arg, call.dtype) if isinstance(arg, Node) else call.emit.constant(arg)
            for arg in given
        ),
    )


@TABLE.converts("pow")
def _square(call: Call) -> Node | None:
    if call["exponent"] != 2 or not isinstance(call.x, Node):
        return None
    x = call.emit.cast(call.x, call.dtype)
    return call.emit("multiply", x, x)


@TABLE.converts("sin")
def _sine(call: Call) -> Node | None:
    """As in the Snake activation. A timestep's embedding is too small to be worth a kernel."""
    return _pointwise("sin", call) if len(call.shape) > 2 else None


@TABLE.converts("flip")
def _flip(call: Call) -> Node | None:
    shape = call.shape
    if len(shape) < 2 or shape[-1] != 2 or list(call["dims"]) not in ([-1], [len(shape) - 1]):
        return None
    x = call.emit.reshape(call.x, (*shape[:-2], 2 * shape[-2]))
    return call.emit.reshape(call.emit.packed(SWAP_PAIRS, [x], {}, x.shape), shape)


for _name, _op in {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "sigmoid": "sigmoid",
    "silu": "nn.silu",
    "gelu": "nn.gelu",
    "relu": "nn.relu",
}.items():
    TABLE.converts(_name)(functools.partial(_pointwise, _op))
