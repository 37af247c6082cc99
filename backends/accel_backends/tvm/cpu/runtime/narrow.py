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
_slabs = Slabs()


def can_narrow(step: Step) -> bool:
    return step.attrs.get("symbol", "").startswith(NarrowMatVec.__name__)


def is_narrow(buffer: Buffer, weights: Mapping[str, Weight]) -> bool:
    """Whether a packed buffer is made only of small integers, with scales."""
    pieces = pieces_of(buffer.recipe) or []
    forms = [getattr(weights[piece.name], "encoded", None) for piece in pieces]
    return bool(forms) and all(x and x.affine and x.group % _GROUP_UNIT == 0 for x in forms)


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
        bits = 4 if values.min() >= -8 and values.max() < 8 else 8
        values, has_offsets = values.view(*scales.shape, -1), bool(offsets.any())
        steps = _steps(values, scales, offsets, bits)[:, None, None]
        numbers = torch.stack([scales * 2 ** (bits - 1), offsets][: 1 + has_offsets], -1) / steps
        numbers, words = numbers.nan_to_num(0, 0, 0).round().short(), _words(values, bits)
        groups = torch.cat([self._by_panel(numbers), self._by_panel(words)], 3)
        panels = torch.cat([self._by_panel(steps).flatten(2), groups.flatten(2)], 2)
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


def _steps(
    values: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor, bits: int
) -> torch.Tensor:
    """Those of int16 weights, or larger where a group's two numbers would not fit."""
    floats, scales, offsets = values.float(), scales.double(), offsets.double()
    sums, squares = floats.sum(2), floats.square_().sum(2)
    squares = scales**2 * squares + 2 * scales * offsets * sums + offsets**2 * values.shape[2]
    largest = torch.maximum(scales.abs() * 2 ** (bits - 1), offsets.abs()).amax(1)
    steps = torch.maximum(squares.sum(1).clamp(min=0).sqrt() / NORM, largest / _LARGEST * 1.001)
    return steps.where(steps == 0, steps.clamp(min=LEAST_SCALE)).float()
