"""Packs weights of 4 or 8 bits as `kernels/narrow_matvec` describes, with no wider copy."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch.nn import functional

from accel.protocol import Affine, Weight

from ....shared.derived import Derived
from ...runtime.plan import Buffer, Step
from ..formats import LEAST_SCALE, NORM
from ..kernels.narrow_matvec import NarrowMatVec
from .packing import pieces_of
from .slabs import Slabs
from .table import Operand

_LARGEST = 2**15 - 1
# One word holds so many values of 4 bits.
_GROUP_UNIT = 8
# The int32 sum of a longer group could overflow.
_LONGEST_GROUP = 2**18
_slabs = Slabs()


def can_narrow(step: Step) -> bool:
    return step.attrs.get("symbol", "").startswith(NarrowMatVec.__name__)


def is_narrow(buffer: Buffer, weights: Mapping[str, Weight]) -> bool:
    """Whether a packed buffer is made only of small integers, with scales."""
    pieces = pieces_of(buffer.recipe) or []
    forms = [getattr(weights[piece.name], "encoded", None) for piece in pieces]
    groups = [x.group if x and x.affine else 0 for x in forms]
    return bool(groups) and all(0 < x <= _LONGEST_GROUP and x % _GROUP_UNIT == 0 for x in groups)


class Narrow(Derived):
    """`operand` and `sizes` are for the kernel, and change whenever it is made again."""

    operand: Operand
    sizes: list[int]

    def __init__(self, buffer: Buffer) -> None:
        self._pieces, self._launch = pieces_of(buffer.recipe) or [], buffer.recipe[-1].attrs
        self._bytes = torch.empty(0, device="cpu")
        super().__init__([piece.name for piece in self._pieces])

    @property
    def is_made(self) -> bool:
        return self._versions is not None

    def _make(self, weights: Mapping[str, Weight]) -> None:
        values, scales, offsets = self._joined(weights)
        least, most = torch.aminmax(values)
        bits = 4 if least >= -8 and most < 8 else 8
        values, has_offsets = values.view(*scales.shape, -1), bool(offsets.any())
        floats, unit = values.float(), 2 ** (bits - 1)
        means, norms = floats.mean(2).double(), torch.linalg.vector_norm(floats, dim=2).double()
        scales, offsets = scales.double(), offsets.double()
        squares = (scales * norms) ** 2 + (2 * scales * means + offsets) * offsets * floats.shape[2]
        steps = _steps(squares.sum(1, keepdim=True), scales * unit)
        scales, offsets = ((x / steps).nan_to_num(0, 0, 0) for x in (scales, offsets))
        factors = (scales * unit).round()
        rows = [words := _words(values, bits), factors.short()[..., None]]
        if has_offsets:  # They also make up for what rounding a scale does to its group's mean.
            rows.append((offsets + (scales - factors / unit) * means).float()[..., None])
        groups = torch.cat([self._by_panel(x) for x in rows], 3)
        panels = torch.cat([self._by_panel(steps[..., None]).flatten(2), groups.flatten(2)], 2)
        if self._bytes.nbytes != panels.nbytes:
            self._bytes = _slabs.take(panels.nbytes)
        self._bytes.view(torch.int16).view(panels.shape).copy_(panels)
        # The kernel finds a panel's steps after as many rows as an int16 panel has words.
        address = self._bytes.data_ptr() - 4 * self._launch["words"] * self._launch["panel"]
        size = panels.shape[2] // 2
        self.operand = address, (self._launch["parts"] * size, size)
        self.sizes = [bits, *words.shape[1:], has_offsets]

    def _by_panel(self, x: torch.Tensor) -> torch.Tensor:
        """From (column, group, row) to (panel, part, group, its rows of columns as int16)."""
        x, width = x.unflatten(0, (self._launch["parts"], -1)), self._launch["panel"]
        x = functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % width)).unflatten(1, (-1, width))
        return x.permute(1, 0, 3, 4, 2).flatten(3).contiguous().view(torch.int16)

    def _joined(self, weights: Mapping[str, Weight]) -> Affine:
        forms = [(weights[x.name].encoded, slice(x.start, x.stop)) for x in self._pieces]  # type: ignore[attr-defined]
        group, pieces = math.gcd(*(form.group for form, _ in forms)), []
        for form, rows in forms:
            values, *others = (each[rows] for each in form.affine())
            pieces.append([values, *(x.repeat_interleave(form.group // group, 1) for x in others)])
        return Affine(*map(torch.cat, zip(*pieces, strict=True)))


def _words(values: torch.Tensor, bits: int) -> torch.Tensor:
    fields = values.unflatten(2, (-1, 16 // bits, 2))
    halves = fields[..., 0, :].short() << 16 - bits
    for i in range(1, 16 // bits):
        halves |= (fields[..., i, :].short() & 2**bits - 1) << 16 - bits * (i + 1)
    return halves.flatten(2).view(torch.int32)


def _steps(squares: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Those of int16 weights, or larger where a factor would not fit."""
    largest = factors.abs().amax(1, keepdim=True)
    steps = torch.maximum(squares.clamp(min=0).sqrt() / NORM, largest / _LARGEST * 1.001)
    return steps.where(steps == 0, steps.clamp(min=LEAST_SCALE)).float()
