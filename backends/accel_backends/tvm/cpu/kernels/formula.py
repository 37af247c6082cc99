"""Works out the fused formulas a vector at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from ...tir import formula
from ...tir.builder import Expr
from ...tir.formula import ARITHMETIC, OPERATORS, SWAP_PAIRS
from .functions import ACTIVATIONS, PASSED_RANGES
from .thread import Worker, let

_LINEAR = ("add", "subtract", "multiply")


class Formula(formula.Formula):
    @property
    def streams(self) -> tuple[str, ...]:
        """The operands that vary by row and by column, which are worth fetching ahead."""
        operands = (step for step in self.steps if step[0] == "operand")
        return tuple(f"{self.name}{step[1]}" for step in operands if step[2] and step[3])

    @property
    def parts(self) -> int:
        return sum(step[0] == "product" for step in self.steps)

    def linear_run(self, part: int) -> list[int]:
        """A product's step, and those that then only scale and shift it.

        A bias or a residual may cancel a product, or hide its noise, so it is judged after them.
        The run ends at its last shift, or at an activation.
        """
        noisy: set[int] = set()
        for at, (kind, *args) in enumerate(self.steps):
            if kind == "product" or (kind in OPERATORS and noisy.intersection(args)):
                noisy.add(at)
        run, length = [self.steps.index(("product", part))], 1
        while len(users := self._users(run[-1])) == 1:
            kind, *args = self.steps[users[0]]
            if kind not in _LINEAR or sum(arg in noisy for arg in args) > 1:
                break
            run += users
            length = length if kind == "multiply" else len(run)
        return run if self._ranges_after(run[-1]) else run[:length]

    def passed_range(self, part: int) -> tuple[float, float] | None:
        """That of an activation at the end of the part's linear run."""
        return next(iter(self._ranges_after(self.linear_run(part)[-1])), None)

    def _ranges_after(self, step: int) -> list[tuple[float, float]]:
        kinds = (self.steps[at][0] for at in self._users(step))
        return [PASSED_RANGES[kind] for kind in kinds if kind in PASSED_RANGES]

    def _users(self, of: int) -> list[int]:
        return [at for at, step in enumerate(self.steps) if step[0] in OPERATORS and of in step[1:]]

    def reading_products(self) -> Formula:
        """An epilogue on its own. Each part's product becomes an operand, "_product0" and so on."""
        steps = (
            ("operand", f"_product{step[1]}", True, True) if step[0] == "product" else step
            for step in self.steps
        )
        return Formula(self.name, tuple(steps))

    def on_row(self, worker: Worker, batch: Expr, row: Expr) -> Callable[..., Expr]:
        """Return a function of (column, mask, *products) that gives a vector of one row.

        Its `inspect` gets each part's number, its product, the end of its linear run, and what
        the run has multiplied it by, if anything.
        """
        rows = {
            step[1]: worker.tensors[f"{self.name}{step[1]}"].row(batch, row if step[2] else 0)
            for step in self.steps
            if step[0] == "operand"
        }

        def evaluate(
            column: Expr, mask: Expr | None, *products: Expr, inspect: Callable | None = None
        ) -> Expr:
            values: list[Expr] = []
            for kind, *args in self.steps:
                if kind == "operand":
                    start = rows[args[0]]
                    value = (start + column).load(mask) if args[2] else start.splat()
                elif kind == "product":
                    value = products[args[0]]
                elif kind == "constant":
                    value = worker.splat(args[0])
                elif kind == SWAP_PAIRS:
                    lanes = [lane ^ 1 for lane in range(worker.isa.lanes)]
                    value = tirx.Shuffle([values[args[0]]], lanes)
                elif kind in ACTIVATIONS:
                    value = ACTIVATIONS[kind](worker, values[args[0]])
                else:
                    value = ARITHMETIC[kind](*(values[i] for i in args))
                values.append(let(value))
            if inspect:
                for part, product in enumerate(products):
                    run = self.linear_run(part)
                    inspect(part, product, values[run[-1]], self._gain(run, values))
            return values[-1]

        return evaluate

    def _gain(self, run: Sequence[int], values: Sequence[Expr]) -> Expr | None:
        products = (self.steps[at][1:] for at in run if self.steps[at][0] == "multiply")
        factors = [values[arg] for args in products for arg in args if arg not in run]
        return functools.reduce(operator.mul, factors) if factors else None
