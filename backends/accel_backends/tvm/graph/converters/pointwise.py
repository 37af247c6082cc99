"""Arithmetic and activations."""

import functools

from ..ir import Node
from .norms import normalize
from .table import Call, Table

TABLE = Table()


def _pointwise(op: str, call: Call) -> Node | None:
    if call.named.get("alpha", 1) != 1 or call.named.get("rounding_mode"):
        return None
    given = [call.x, call["other"]] if "other" in call.named else [call.x]
    if not any(isinstance(arg, Node) for arg in given):
        return None
    if op == "divide" and (normalized := normalize(call)):
        return normalized
    if call.named.get("approximate") == "tanh":
        op = "nn.gelu_tanh"
    return call.emit(
        op,
        *(
            call.emit.cast(arg, call.dtype) if isinstance(arg, Node) else call.emit.constant(arg)
            for arg in given
        ),
    )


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
