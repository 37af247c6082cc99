"""Packs weights of 4 or 8 bits as `kernels/narrow_matvec` describes, with no wider copy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping

import torch
from torch.nn import functional

from accel.protocol import Affine, Weight

from ....shared.derived import Derived
from ...runtime.layout import ceil_div
from ...runtime.memory import Memory
from ...runtime.plan import Buffer, Step
from ..conventions import NARROW_KERNEL
from ..formats import LEAST_SCALE, NORM
from .packing import rows_of
from .table import Operand

_LARGEST = 2**15 - 1
# One word holds so many values of 4 bits.
_GROUP_UNIT = 8
# The int32 sum of a longer group could overflow.
_LONGEST_GROUP = 2**18
# So that what is worked out on the way stays in the cache.
_VALUES_AT_ONCE = 2**20


def can_narrow(step: Step) -> bool:
    return step.attrs.get("symbol", "").startswith(NARROW_KERNEL)


def is_narrow(buffer: Buffer, weights: Mapping[str, Weight]) -> bool:
    """Whether a packed buffer is made only of small integers, with scales."""
    pieces = rows_of(buffer.recipe) or []
    forms = [getattr(weights[piece.name], "encoded", None) for piece in pieces]
    groups = [x.group if x and x.affine else 0 for x in forms]
    return bool(groups) and all(0 < x <= _LONGEST_GROUP and x % _GROUP_UNIT == 0 for x in groups)


class Narrow(Derived):
    """`operand` and `sizes` are for the kernel, and change whenever it is made again."""

    operand: Operand
    sizes: list[int]

    def __init__(self, buffer: Buffer) -> None:
        self._pieces, self._launch = rows_of(buffer.recipe) or [], buffer.recipe[-1].attrs
        super().__init__([piece.name for piece in self._pieces])

    @property
    def is_made(self) -> bool:
        return self._versions is not None

    def _make(self, weights: Mapping[str, Weight]) -> None:
        values, scales, offsets = whole = self._joined(weights)
        least, most = torch.aminmax(values)
        bits, has_offsets = 4 if least >= -8 and most < 8 else 8, bool(offsets.any())
        parts, width, groups = self._launch["parts"], self._launch["panel"], scales.shape[1]
        group_rows = values.shape[1] // groups * bits // 32
        size = width + groups * (width * (group_rows + has_offsets) + width // 2)
        shape = ceil_div(len(values) // parts, width), parts, size
        self._memory = Memory(4 * math.prod(shape))
        panels = self._memory.bytes.view(torch.int32).view(shape)
        at_once = ceil_div(_VALUES_AT_ONCE, width * values.shape[1])
        for part, first in itertools.product(range(parts), range(0, len(panels), at_once)):
            columns = (x.chunk(parts)[part][first * width :][: at_once * width] for x in whole)
            made = _panels(Affine(*columns), bits, has_offsets, width)
            panels[first : first + at_once, part] = made
        # The kernel finds a panel's steps after as many rows as an int16 panel has words.
        address = panels.data_ptr() - 4 * self._launch["words"] * width
        self.operand = address, panels.stride()[:2]
        self.sizes = [bits, groups, group_rows, has_offsets]

    def _joined(self, weights: Mapping[str, Weight]) -> Affine:
        forms = [(weights[x.name].encoded, slice(x.start, x.stop)) for x in self._pieces]  # type: ignore[attr-defined]
        group, pieces = math.gcd(*(form.group for form, _ in forms)), []
        for form, rows in forms:
            values, *others = (each[rows] for each in form.affine())
            pieces.append([values, *(x.repeat_interleave(form.group // group, 1) for x in others)])
        return Affine(*map(torch.cat, zip(*pieces, strict=True)))


def _panels(columns: Affine, bits: int, has_offsets: bool, width: int) -> torch.Tensor:
    values, scales, offsets = (functional.pad(x, (0, 0, 0, -len(x) % width)) for x in columns)
    values, unit = values.view(*scales.shape, -1), 2 ** (bits - 1)
    floats, scales, offsets = values.float(), scales.double(), offsets.double()
    means, norms = floats.mean(2), torch.linalg.vector_norm(floats, dim=2)
    squares = (scales * norms) ** 2 + (2 * scales * means + offsets) * offsets * values.shape[2]
    steps = _steps(squares.sum(1, keepdim=True), scales * unit)
    scales, offsets = ((x / steps).nan_to_num(0, 0, 0) for x in (scales, offsets))
    factors = (scales * unit).round()
    rows = [_words(values, bits), factors.short()[..., None]]
    if has_offsets:  # They also make up for what rounding a scale does to its group's mean.
        rows.append((offsets + (scales - factors / unit) * means).float()[..., None])

    def by_panel(x: torch.Tensor) -> torch.Tensor:
        """From (column, group, row) to (panel, group, the words of its rows)."""
        turned = x.unflatten(0, (-1, width)).permute(0, 2, 3, 1)
        return turned.flatten(2).contiguous().view(torch.int32)

    groups = torch.cat([by_panel(x) for x in rows], 2)
    return torch.cat([by_panel(steps[..., None]).flatten(1), groups.flatten(1)], 1)


def _words(values: torch.Tensor, bits: int) -> torch.Tensor:
    pairs = (values.short() & 2**bits - 1).view(torch.int32).unflatten(2, (-1, 16 // bits))
    return functools.reduce(lambda high, low: low.add(high, alpha=2**bits), pairs.unbind(3))


def _steps(squares: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Those of int16 weights, or larger where a factor would not fit."""
    largest = factors.abs().amax(1, keepdim=True)
    steps = torch.maximum(squares.clamp(min=0).sqrt() / NORM, largest / _LARGEST * 1.001)
    return steps.where(steps == 0, steps.clamp(min=LEAST_SCALE)).float()
