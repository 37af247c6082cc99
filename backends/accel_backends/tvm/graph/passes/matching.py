"""Matching a node against a pattern.

A pattern is a name, which stands for the same node wherever it appears; a number, for a constant;
or a tuple of an operator and its arguments' patterns. PyTorch's operators go by their ATen names.
An operator written as "op as name" also names its node.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..ir import Node

Pattern = str | float | tuple[Any, ...]
Match = dict[str, Node]
_COMMUTATIVE = ("add", "multiply")


def match(pattern: Pattern, node: Node) -> Match | None:
    return next(_matches([(pattern, node)], {}), None)


def _matches(pairs: Sequence[tuple[Pattern, Node]], known: Match) -> Iterator[Match]:
    if not pairs:
        yield known
        return
    (pattern, node), *rest = pairs
    if isinstance(pattern, str):
        if known.get(pattern, node) is node:
            yield from _matches(rest, known | {pattern: node})
    elif not isinstance(pattern, tuple):
        if node.op == "constant" and math.isclose(node.attrs["value"], pattern, rel_tol=1e-7):
            yield from _matches(rest, known)
    else:
        op, _, name = pattern[0].partition(" as ")
        if op == node.attrs.get("op", node.op) and len(pattern) == len(node.args) + 1:
            for args in (node.args, node.args[::-1]) if op in _COMMUTATIVE else (node.args,):
                named = [(name, node)] if name else []
                yield from _matches([*named, *zip(pattern[1:], args, strict=True), *rest], known)
