"""Works out the fused formulas in one thread, with the GPU's own exponential."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from ...tir.builder import Expr, let
from ...tir.formula import ARITHMETIC, LOG2_E, SWAP_PAIRS, Formula
from .thread import Thread, exp2, real, reciprocal


def _sigmoid(x: Expr) -> Expr:
    return reciprocal(exp2(x * -LOG2_E) + 1.0)


# Each keeps a NaN, since that is how an overflow in fp16 comes to be noticed.
_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "sigmoid": _sigmoid,
    "nn.silu": lambda x: x * _sigmoid(x),
    "nn.gelu": lambda x: x * (tirx.erf(x * math.sqrt(0.5)) * 0.5 + 0.5),
    "nn.gelu_tanh": lambda x: x * _sigmoid((x * x * x * 0.044715 + x) * math.sqrt(8 / math.pi)),
    "nn.relu": lambda x: tirx.Select(x < 0.0, real(0), x),
    # The quick `__sinf` is inexact beyond π.
    "sin": lambda x: tirx.call_pure_extern("float32", "sinf", x),
}


def evaluate(
    formula: Formula,
    thread: Thread,
    place: tuple[Expr, Expr, Expr],
    width: int,
    products: Sequence[list[Expr]] = (),
) -> list[Expr]:
    """The values of `width` columns, from a (batch, row, column) on."""
    batch, row, column = place
    values: list[list[Expr]] = []
    for kind, *args in formula.steps:
        if kind == "operand":
            start = thread.tensors[f"{formula.name}{args[0]}"].row(batch, row if args[1] else 0)
            value = (start + column).load(width) if args[2] else start.load() * width
        elif kind == "product":
            value = products[args[0]]
        elif kind == "constant":
            value = [real(args[0])] * width
        elif kind == SWAP_PAIRS:
            value = [values[args[0]][at ^ 1] for at in range(width)]
        elif kind in _ACTIVATIONS:
            value = [_ACTIVATIONS[kind](x) for x in values[args[0]]]
        else:
            value = list(map(ARITHMETIC[kind], *(values[i] for i in args)))
        values.append([let(x) for x in value])
    return values[-1]
