"""The register-tiled product in int8, a group of words at a time, as `formats` describes.

The byte dot products take one unsigned operand, so rows are stored with 128 added. Each group's
sums start from an offset that takes this away again. Without VNNI they are kept as two int16
halves, which may wrap round on the way, since only their final values must fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ...tir.builder import Expr, let, loop
from ..formats import COLUMN_BOUNDS, GROUP_EXTRA_ROWS, GROUP_WORDS, LEAST_SCALE, ROW_BOUNDS, Bounds
from .functions import ROUNDER
from .product import Product, at_least_unless_zero, inverse, is_out_of_range
from .thread import (
    Pointer,
    Register,
    across_lanes,
    as_float,
    as_int,
    chunks,
    double,
    lane_sum,
    lanes_of,
    least,
    single,
)

_UNSIGNED = 128


@contextmanager
def _groups(words: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Yields each group's number, its first word and its count of words."""
    with loop(chunks(words, GROUP_WORDS)) as group:
        first = let(group * GROUP_WORDS)
        yield group, first, let(least(GROUP_WORDS, words - first))


def _scale(halves: Sequence[Expr], largest: Expr, bounds: Bounds) -> Expr:
    """From the sum of squares in each half of the words, and the largest size."""
    total = let(halves[0] + halves[1])
    needed = tirx.max(tirx.max(*halves) * bounds.norm**-2, largest * largest * bounds.largest**-2)
    # `max` may drop a NaN, so a tiny multiple of the sum is added to keep it.
    usual = tirx.sqrt(needed + total * 1e-12)
    # As if all of a half's values were the largest, which needs no squares.
    safe = at_least_unless_zero(LEAST_SCALE, largest * (math.sqrt(2 * GROUP_WORDS) / bounds.norm))
    return let(tirx.Select(is_out_of_range(total), safe, usual))


class Int8Product(Product):
    @property
    def noise(self) -> float:
        """Of one group, whose two halves each have the norm of their bounds at most."""
        return math.hypot(ROW_BOUNDS.norm, COLUMN_BOUNDS.norm) / math.sqrt(6)

    def pack_rows(
        self,
        sources: Sequence[Pointer],
        squares: Sequence[Expr],
        rows: Sequence[Pointer],
        words: Expr,
    ) -> list[Expr]:
        lanes, splat = self.worker.isa.lanes, self.worker.splat
        squared = [Register(double(0)) for _ in rows]
        for source, row, squared_step in zip(sources, rows, squared, strict=True):
            with _groups(words) as (group, first, count):
                total, largest = Register(splat(0.0)), Register(splat(0.0))
                with loop(first, first + count, lanes // self.per_word) as word:
                    value = let((source + word * self.per_word).load())
                    total.value = value * value + total.value
                    largest.value = tirx.max(largest.value, tirx.abs(value))
                halves = [_sum_of_half(let(total.value), half) for half in (0, 1)]
                scale = _scale(halves, across_lanes(tirx.max, largest.value), ROW_BOUNDS)
                (row + words + group).store(scale)
                squared_step.value += double(scale) * double(scale)
            with _groups(words) as (group, first, count):
                factor = let(splat(inverse(let((row + words + group).scalar()))))
                with loop(first, first + count, lanes // self.per_word) as word:
                    value = (source + word * self.per_word).load()
                    rounded = as_int(value * factor + (ROUNDER + _UNSIGNED))
                    (row + word).store(as_float(tirx.Cast(f"int8x{lanes}", rounded)))
        return [let(single(tirx.sqrt(total.value))) for total in squared]

    def column_steps(self, panel: Pointer) -> Expr:
        """The root mean square of their groups' scales."""
        words, squares = self.worker.sizes.words, Register(double(self.worker.splat(0.0)))
        with _groups(words) as (group, first, count):
            scales = panel + (first + group * GROUP_EXTRA_ROWS + count) * self.worker.isa.panel
            scale = let(double(scales.load()))
            squares.value = scale * scale + squares.value
        groups = self.worker.splat(double(chunks(words, GROUP_WORDS)))
        return single(tirx.sqrt(squares.value / groups))

    def pack_panel(self, read: Callable[[Expr], Expr], words: Expr, panel: Pointer) -> None:
        splat, width = self.worker.splat, self.worker.isa.panel
        with _groups(words) as (group, first, count):
            *halves, largest = (Register(splat(0.0)) for _ in range(3))
            with loop(first, first + count) as word:
                for i in range(self.per_word):
                    value = let(read(word * self.per_word + i))
                    halves[i // 2].value += value * value
                    largest.value = tirx.max(largest.value, tirx.abs(value))
            scale = _scale([half.value for half in halves], largest.value, COLUMN_BOUNDS)
            factor, added = inverse(scale), Register(self._sums(splat(0.0)))
            target = (panel + (first + group * GROUP_EXTRA_ROWS) * width).fixed()
            all_128 = as_float(splat(-0x7F7F7F80, "int32"))
            with loop(count) as word:
                rows = range(self.per_word)
                packed = let(
                    self.word([read((first + word) * self.per_word + i) * factor for i in rows])
                )
                (target + word * width).store(packed)
                added.value = self._accumulate(added.value, all_128, packed)
            (target + count * width).store(scale)
            (target + (count + 1) * width).store(as_float(self._sums(splat(0.0)) - added.value))

    def store_tile(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        prefetch: Callable[[Expr], None],
        targets: Sequence[Pointer],
    ) -> None:
        isa, words = self.worker.isa, self.worker.sizes.words
        vectors = range(0, isa.panel, isa.lanes)
        for target in targets:
            for lane in vectors:
                (target + lane).store(self.worker.splat(0.0))
        with _groups(words) as (group, first, count):
            place = let(first + group * GROUP_EXTRA_ROWS)
            weights = (panel + place * isa.panel).fixed()
            scales = (weights + count * isa.panel).fixed()
            starts = [row + first for row in rows]
            tile = self.tile(starts, weights, count, prefetch=lambda word: prefetch(place + word))
            for row, sums, target in zip(rows, tile, targets, strict=True):
                for lane, total in zip(vectors, sums, strict=True):
                    scaled = total * (scales + lane).load()
                    kept = (target + lane).load()
                    (target + lane).store(scaled * (row + words + group).splat() + kept)

    def _first_sums(self, panel: Pointer, words: Expr) -> list[Expr]:
        isa = self.worker.isa
        offsets = panel + (words + 1) * isa.panel
        return [self._sums((offsets + lane).load()) for lane in range(0, isa.panel, isa.lanes)]

    def _sums(self, words: Expr) -> Expr:
        return as_int(words, 32 if self.worker.isa.dot_accumulates else 16)

    def _accumulate(self, total: Expr, left: Expr, right: Expr) -> Expr:
        return self._dot(self.worker.isa.byte_dot, total, as_int(left, 8), as_int(right, 8))

    def _as_float(self, total: Expr) -> Expr:
        if not self.worker.isa.dot_accumulates:
            total = self.add_halves(self.worker.splat(0, "int32"), as_float(total))
        return super()._as_float(total)


def _sum_of_half(vector: Expr, half: int) -> Expr:
    """Add up the lanes that become the first two bytes of a word, or the last two."""
    lanes = [lane for lane in range(lanes_of(vector)) if lane % 4 // 2 == half]
    return lane_sum(tirx.Shuffle([vector], lanes))
