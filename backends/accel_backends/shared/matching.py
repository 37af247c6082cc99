"""Matching a node against a pattern. Any node with a `target` and `args` will do, as Relax's do.

A pattern is a name, which stands for the same argument wherever it appears; a number; or a tuple
of an operator and its arguments' patterns. An operator written as "op as name" also names its node.
Casts between fp32 and 16-bit floats are looked through.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .nodes import CAST, HALF_DTYPES, val

Pattern = str | float | tuple[Any, ...]
Match = dict[str, Any]
ADD, MUL = "aten.add.Tensor", "aten.mul.Tensor"
_COMMUTATIVE = (ADD, MUL, "add", "multiply")
_FLOATS = {torch.float32, *HALF_DTYPES}


def match(pattern: Pattern, node: Any) -> Match | None:
    return next(_matches([(pattern, node)], {}), None)


def _matches(pairs: Sequence[tuple[Pattern, Any]], known: Match) -> Iterator[Match]:
    if not pairs:
        yield known
        return
    (pattern, node), *rest = pairs
    target = getattr(node, "target", None)
    if target is CAST and {val(node).dtype, val(node.args[0]).dtype} <= _FLOATS:
        yield from _matches([(pattern, node.args[0]), *rest], known)
    elif isinstance(pattern, str):
        if known.get(pattern, node) is node:
            yield from _matches(rest, known | {pattern: node})
    elif not isinstance(pattern, tuple):
        if isinstance(node, int | float) and math.isclose(node, pattern, rel_tol=1e-7):
            yield from _matches(rest, known)
    else:
        op, _, name = pattern[0].partition(" as ")
        has_keywords = bool(getattr(node, "kwargs", None))
        if op == str(target) and len(pattern) == len(node.args) + 1 and not has_keywords:
            for args in (node.args, node.args[::-1]) if op in _COMMUTATIVE else (node.args,):
                named = [(name, node)] if name else []
                yield from _matches([*named, *zip(pattern[1:], args, strict=True), *rest], known)
