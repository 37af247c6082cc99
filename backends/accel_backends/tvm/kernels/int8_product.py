"""The register-tiled product in int8, a group of words at a time, as `formats` describes.

The byte dot products take one unsigned operand, so rows are stored with 128 added. Each group's
sums start from an offset that takes this away again. Without VNNI they are kept as two int16
halves, which may wrap round on the way, since only their final values must fit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ..formats import (
    COLUMN_BOUNDS,
    GROUP_EXTRA_ROWS,
    GROUP_WORDS,
    ROW_BOUNDS,
    SQUARES_FLOOR,
    Bounds,
)
from .builder import (
    Expr,
    Pointer,
    Register,
    across_lanes,
    as_float,
    as_int,
    chunks,
    lane_sum,
    lanes_of,
    least,
    let,
    loop,
)
from .functions import ROUNDER
from .product import Product

_UNSIGNED = 128


@contextmanager
def _groups(words: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Yields each group's number, its first word and its count of words."""
    with loop(chunks(words, GROUP_WORDS)) as group:
        first = let(group * GROUP_WORDS)
        yield group, first, let(least(GROUP_WORDS, words - first))


def _scale(halves: Sequence[Expr], largest: Expr, bounds: Bounds) -> Expr:
    """From the sum of squares in each half of the words, and the largest square."""
    needed = tirx.max(tirx.max(*halves) * bounds.norm**-2, largest * bounds.largest**-2)
    # `max` may drop a NaN, so a trace of the sum carries it.
    trace = (halves[0] + halves[1]) * 1e-12
    return let(tirx.sqrt(needed + trace + SQUARES_FLOOR * bounds.norm**-2))


class Int8Product(Product):
    def pack_rows(
        self,
        sources: Sequence[Pointer],
        squares: Sequence[Expr],
        rows: Sequence[Pointer],
        words: Expr,
    ) -> None:
        lanes, splat = self.worker.isa.lanes, self.worker.splat
        for source, row in zip(sources, rows, strict=True):
            with _groups(words) as (group, first, count):
                total, largest = Register(splat(0.0)), Register(splat(0.0))
                with loop(first, first + count, lanes // self.per_word) as word:
                    value = let((source + word * self.per_word).load())
                    square = let(value * value)
                    total.value += square
                    largest.value = tirx.max(largest.value, square)
                halves = [_sum_of_half(let(total.value), half) for half in (0, 1)]
                scale = _scale(halves, across_lanes(tirx.max, largest.value), ROW_BOUNDS)
                (row + words + group).store(scale)
            with _groups(words) as (group, first, count):
                factor = let(splat(1.0 / (row + words + group).scalar()))
                with loop(first, first + count, lanes // self.per_word) as word:
                    value = (source + word * self.per_word).load()
                    rounded = as_int(value * factor + (ROUNDER + _UNSIGNED))
                    (row + word).store(as_float(tirx.Cast(f"int8x{lanes}", rounded)))

    def pack_panel(self, read: Callable[[Expr], Expr], words: Expr, panel: Pointer) -> None:
        splat, width = self.worker.splat, self.worker.isa.panel
        with _groups(words) as (group, first, count):
            *halves, largest = (Register(splat(0.0)) for _ in range(3))
            with loop(first, first + count) as word:
                for i in range(self.per_word):
                    value = let(read(word * self.per_word + i))
                    halves[i // 2].value += value * value
                    largest.value = tirx.max(largest.value, value * value)
            scale = _scale([half.value for half in halves], largest.value, COLUMN_BOUNDS)
            factor, added = let(splat(1.0) / scale), Register(self._sums(splat(0.0)))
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
        isa, splat = self.worker.isa, self.worker.splat
        if not isa.dot_accumulates:
            ones = as_int(splat(0x00010001, "int32"), 16)
            total = self._dot(isa.dot, splat(0, "int32"), total, ones)
        return super()._as_float(total)


def _sum_of_half(vector: Expr, half: int) -> Expr:
    """Add up the lanes that become the first two bytes of a word, or the last two."""
    lanes = [lane for lane in range(lanes_of(vector)) if lane % 4 // 2 == half]
    return lane_sum(tirx.Shuffle([vector], lanes))
