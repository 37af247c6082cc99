"""Pointwise formulas, which run alone or on the way into or out of a heavier kernel."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
# Each target has its own code for the activations.
OPERATORS = (*ARITHMETIC, "sigmoid", "nn.silu", "nn.gelu", "nn.gelu_tanh", "nn.relu", "sin")
# This exchanges columns 0 and 1, 2 and 3, and so on.
SWAP_PAIRS = "swap_pairs"
LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Formula:
    """Steps in order, the last of which is the result. A step is one of:

    ("operand", number, varies by row, varies by column): one of the kernel's tensors
    ("product", part): a result of the kernel's own multiplication
    ("constant", value)
    (an operator, the positions of the steps that it takes)

    Operand tensors are called `name` plus their number.
    """

    name: str
    steps: tuple[tuple[Any, ...], ...]

    @classmethod
    def from_json(cls, name: str, steps: Sequence[Sequence[Any]]) -> Self:
        return cls(name, tuple(map(tuple, steps)))

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(f"{self.name}{step[1]}" for step in self.steps if step[0] == "operand")
