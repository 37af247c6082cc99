"""Rewrites arithmetic on pairs of neighbouring channels, as rotary embeddings do it.

Models spell it with `unbind` and `stack`, with slices of step 2, or with complex numbers. Each is
linear in the pair, and so is x * A + swap(x) * B, where `swap` exchanges the two of each pair and
the tables A and B are much smaller than x. That is pointwise, and reads x in order.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from ...shared.matching import match
from ...shared.nodes import CAST, arguments, aten, before, calls, cast, is_foreign, replace, val

# A table, a number, or None for a term that is absent.
Factor = fx.Node | float | None
_META = torch.device("meta")
_PASSING_ON = (CAST, aten.reshape.default, aten.permute.default, aten.transpose.int)
_COMPLEX = (
    "aten.view_as_real.default",
    ("aten.mul.Tensor", ("aten.view_as_complex.default", "pairs"), "table"),
)


class _Form(NamedTuple):
    """even * (the first of each pair) + odd * (the second)"""

    source: fx.Node  # The pairs, along its last axis or its last two.
    even: Factor
    odd: Factor


def rewrite_pairs(graph: fx.Graph) -> None:
    for node in calls(graph, *_INTERLEAVINGS):
        if not _ends_narrow(node):
            continue
        forms = _INTERLEAVINGS[node.target](node)
        if forms and (rotated := _rotation(node, *forms)):
            replace(node, rotated)
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or is_foreign(node))


def _ends_narrow(node: fx.Node) -> bool:
    """Whether it is at most fp32, or is rounded to that at once, as after a complex128 table."""
    if val(node).dtype != torch.float64:
        return val(node).is_floating_point()
    return all(user.target in _PASSING_ON and _ends_narrow(user) for user in node.users)


def _was_widened(node: Any) -> bool:
    """Whether fp32 holds it exactly."""
    if val(node).dtype != torch.float64:
        return val(node).is_floating_point()
    return node.target in _PASSING_ON and _was_widened(node.args[0])


def _stacked(node: Any) -> list[_Form | None] | None:
    parts, axis = node.args[0], arguments(node)["dim"]
    is_last = len(parts) == 2 and axis in (-1, val(node).ndim - 1)
    return [_form(node, part) for part in parts] if is_last else None


def _scattered(node: Any) -> list[_Form | None] | None:
    """`out[..., 0::2] = a` and `out[..., 1::2] = b`, in either order."""
    writes = [node, node.args[0]]
    if writes[1].target is not node.target or {_parity(each) for each in writes} != {0, 1}:
        return None
    return [_form(node, each.args[1]) for each in sorted(writes, key=_parity)]  # type: ignore[arg-type]


def _complex(node: fx.Node) -> list[_Form | None] | None:
    if not (found := match(_COMPLEX, node)) or not isinstance(found["table"], fx.Node):
        return None
    if not val(found["table"]).is_complex():
        return None
    parts = before(node, aten.view_as_real.default, found["table"])
    cos, sin = (before(node, aten.select.int, parts, -1, at) for at in (0, 1))
    return [_Form(found["pairs"], cos, _times(node, sin, -1.0)), _Form(found["pairs"], sin, cos)]


_INTERLEAVINGS: dict[Any, Any] = {
    aten.stack.default: _stacked,
    aten.slice_scatter.default: _scattered,
    aten.view_as_real.default: _complex,
}


def _parity(node: fx.Node) -> int | None:
    """0 or 1, if it slices every second value of the last axis."""
    given = arguments(node)
    shape = val(given["input"]).shape
    if given["dim"] not in (-1, len(shape) - 1) or shape[-1] % 2:
        return None
    places = range(shape[-1])[given["start"] : given["end"] : given["step"]]
    return next((at for at in (0, 1) if places == range(at, shape[-1], 2)), None)


def _form(place: fx.Node, node: Any) -> _Form | None:
    target = getattr(node, "target", None)
    if target is aten.select.int:
        source, axis, at = node.args
        is_pair = axis in (-1, val(node).ndim) and val(source).shape[-1] == 2
        return _half(source, at % 2) if is_pair else None
    if target is aten.slice.Tensor:
        return None if (at := _parity(node)) is None else _half(node.args[0], at)
    if target is CAST:
        return _form(place, node.args[0]) if val(node).is_floating_point() else None
    if target is aten.neg.default:
        return _scaled(place, _form(place, node.args[0]), -1.0)
    if target is aten.mul.Tensor:
        for value, table in (node.args, node.args[::-1]):
            is_whole = isinstance(value, fx.Node) and val(value).shape == val(node).shape
            if is_whole and _is_small(table, value):
                return _scaled(place, _form(place, value), table)
    if target in (aten.add.Tensor, aten.sub.Tensor) and not node.kwargs:
        first, second = (_form(place, arg) for arg in node.args)
        return _sum(first, _scaled(place, second, 1.0 if target is aten.add.Tensor else -1.0))
    return None


def _is_small(table: Any, value: fx.Node) -> bool:
    if not isinstance(table, fx.Node):
        return isinstance(table, int | float)
    return val(table).is_floating_point() and val(table).numel() < val(value).numel()


def _half(source: fx.Node, at: int) -> _Form:
    return _Form(source, None, 1.0) if at else _Form(source, 1.0, None)


def _scaled(place: fx.Node, form: _Form | None, by: Any) -> _Form | None:
    return form and _Form(form.source, _times(place, form.even, by), _times(place, form.odd, by))


def _times(place: fx.Node, factor: Factor, by: Any) -> Factor:
    if factor is None or by == 1:
        return factor
    if isinstance(factor, fx.Node):
        return before(place, aten.mul.Tensor, factor, by)
    return _times(place, by, factor) if isinstance(by, fx.Node) else factor * by


def _sum(first: _Form | None, second: _Form | None) -> _Form | None:
    """Only of one term in each of the two values."""
    if not (first and second and first.source is second.source):
        return None
    even, odd = (first, second) if first.odd is None else (second, first)
    return _Form(first.source, even.even, odd.odd) if even.odd is odd.even is None else None


def _rotation(node: fx.Node, first: _Form | None, second: _Form | None) -> fx.Node | None:
    if not (first and second and first.source is second.source):
        return None
    source, shape = first.source, list(val(node).shape)
    is_paired = node.target is not aten.slice_scatter.default
    wide = [*shape[:-2], math.prod(shape[-2:])] if is_paired else shape
    pairs = [*wide[:-1], wide[-1] // 2, 2]
    # With one pair a row, a slice and a selection look alike but broadcast differently.
    if list(val(source).shape) not in (wide, pairs) or len(shape) < 3 or wide[-1] < 4:
        return None
    factors = (first.even, second.odd), (first.odd, second.even)
    if val(node).dtype == torch.float64 and not _was_widened(source):
        return None
    if any((a is None) != (b is None) for a, b in factors) or not val(source).is_floating_point():
        return None
    x = cast(node, source, torch.float32)
    swapped = before(node, aten.flip.default, before(node, aten.reshape.default, x, pairs), [-1])
    terms = [
        before(
            node,
            aten.mul.Tensor,
            before(node, aten.reshape.default, value, wide),
            _interleaved(node, both, pairs[-2]),
        )
        for value, both in zip((x, swapped), factors, strict=True)
        if both[0] is not None
    ]
    total = before(node, aten.add.Tensor, *terms) if terms[1:] else terms[0]
    return before(node, aten.reshape.default, cast(node, total, val(node).dtype), shape)


def _interleaved(place: fx.Node, factors: tuple[Factor, Factor], count: int) -> fx.Node:
    tables = [
        cast(place, each, torch.float32)
        if isinstance(each, fx.Node)
        else before(place, aten.full.default, [count], each, dtype=torch.float32, device=_META)
        for each in factors
    ]
    shape = list(torch.broadcast_shapes([count], *(val(each).shape for each in tables)))
    parts = [before(place, aten.expand.default, each, shape) for each in tables]
    both = before(place, aten.stack.default, parts, -1)
    return before(place, aten.reshape.default, both, [*shape[:-1], 2 * count])
