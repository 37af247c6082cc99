"""Groups of pointwise operators, and the formulas that compute them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...tir.formula import OPERATORS, SWAP_PAIRS
from ..ir import Emitter, Node
from .patterns import Rows, as_rows, with_rank

MAX_NODES = 24


def _operand_rows(arg: Node, user: Node) -> Rows | None:
    """How a kernel would read `arg`, or None if only some of its middle axes are broadcast."""
    shape = with_rank(arg.shape, len(user.shape))
    rows = as_rows(shape)
    return rows if rows[1] == 1 or shape[1:-1] == user.shape[1:-1] else None


def is_pointwise(node: Node) -> bool:
    """Whether a formula can compute this. A reshape that keeps the rows is the identity."""
    if node.fixed or node.dtype != "float32":
        return False
    if node.op == "reshape":
        return as_rows(node.shape) == as_rows(node.args[0].shape)
    is_known = node.op in OPERATORS or node.op == SWAP_PAIRS
    return is_known and all(_operand_rows(arg, node) for arg in node.args)


def grow_forward(seeds: list[Node], position: dict[Node, int], taken: set[Node]) -> list[Node]:
    """The longest run of operators after `seeds` of which only the last is needed elsewhere."""
    group, longest = list(seeds), len(seeds)
    while len(group) < MAX_NODES:
        users = [user for node in group for user in node.users if user and user not in group]
        node = min(users, key=position.__getitem__, default=None)
        # A product's error is judged column by column, so its epilogue must not mix them.
        if not node or node in taken or not is_pointwise(node) or node.op == SWAP_PAIRS:
            break
        if as_rows(node.shape) != as_rows(seeds[0].shape):
            break
        group.append(node)
        if all(user in group for inner in group[:-1] for user in inner.users):
            longest = len(group)
    return group[len(seeds) : longest]


def grow_backward(last: Node, position: dict[Node, int], taken: set[Node]) -> list[Node]:
    """`last` and the operators before it that nothing else needs."""
    group = [last]
    rejected: set[Node] = set()
    while len(group) < MAX_NODES:
        args = {arg for node in group for arg in node.args if is_pointwise(arg)}
        node = max(args - {*group, *rejected}, key=position.__getitem__, default=None)
        if not node:
            break
        private = node not in taken and all(user in group for user in node.users)
        if private and as_rows(node.shape) == as_rows(last.shape):
            group.append(node)
        else:
            rejected.add(node)
    return group[::-1]


@dataclass
class FormulaWriter:
    """Collects the steps of a `Formula`, and emits its operands as (batch, rows, columns)."""

    emit: Emitter
    rows: Rows
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    operands: list[Node] = field(default_factory=list)
    known: dict[Node, int] = field(default_factory=dict)

    def step(self, *step: Any) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def operand(self, value: Node, rows: Rows) -> int:
        """Read a node of the new function."""
        if value.op == "constant":
            return self.step("constant", value.attrs["value"])
        self.operands.append(self.emit.reshape(value, rows))
        return self.step("operand", len(self.operands) - 1, rows[1] > 1, rows[2] > 1)

    def compute(self, group: list[Node]) -> None:
        for node in group:
            for arg in node.args:
                if arg not in self.known:
                    rows = self.rows if node.op == "reshape" else _operand_rows(arg, node)
                    assert rows
                    self.known[arg] = self.operand(self.emit[arg], rows)
            args = [self.known[arg] for arg in node.args]
            self.known[node] = args[0] if node.op == "reshape" else self.step(node.op, *args)
