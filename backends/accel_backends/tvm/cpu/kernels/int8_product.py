"""The register-tiled product in int8, a group of words at a time, as `formats` describes.

The byte dot products take one unsigned operand, so rows are stored with 128 added. Each group's
sums start from an offset that takes this away again. Without VNNI they are kept as two int16
halves, which may wrap round on the way, since only their final values must fit.

A block's sum is cut into slices, whose weights stay in the first-level cache for all its rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ...tir.builder import Expr, index, loop, when
from ..formats import (
    COLUMN_BOUNDS,
    FULL_BOUNDS,
    FULL_GROUP_WORDS,
    GROUP_EXTRA_ROWS,
    GROUP_WORDS,
    LEAST_SCALE,
    ROW_BOUNDS,
    Bounds,
)
from .fetcher import Stream
from .functions import ROUNDER
from .product import TAIL_ROWS, Product, at_least_unless_zero, inverse, is_out_of_range
from .thread import (
    CACHE_LINE_WORDS,
    Pointer,
    Register,
    across_lanes,
    as_float,
    as_int,
    chunks,
    divide,
    double,
    lane_sum,
    lanes_of,
    least,
    let,
    single,
)

_UNSIGNED = 128
SLICE_WORDS = 128


def _larger(largest: Expr, value: Expr) -> Expr:
    """Sizes are compared as integers, among which a NaN is the largest."""
    return tirx.max(largest, as_int(tirx.abs(value)))


def _scale(halves: Sequence[Expr], largest: Expr, bounds: Bounds) -> Expr:
    """From the sum of squares in each half of the words, and the largest size."""
    if bounds is FULL_BOUNDS:
        return at_least_unless_zero(LEAST_SCALE, largest * (1 / bounds.largest))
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
        """Of one group, whose two halves each have the norm of their bounds."""
        return math.hypot(*(self._bounds(x).norm for x in (ROW_BOUNDS, COLUMN_BOUNDS))) / 6**0.5

    @property
    def _group(self) -> int:
        """Its words."""
        return FULL_GROUP_WORDS if self.worker.isa.dot_accumulates else GROUP_WORDS

    @contextmanager
    def _groups(self, words: Expr, span: Sequence[Expr] = ()) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Yields each group's number, its first word and its count of words."""
        with loop(*span or [chunks(words, self._group)]) as group:
            first = let(group * self._group)
            yield group, first, let(least(self._group, words - first))

    def _bounds(self, narrow: Bounds) -> Bounds:
        return FULL_BOUNDS if self.worker.isa.dot_accumulates else narrow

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
            with self._groups(words) as (group, first, count):
                total, largest = Register(splat(0.0)), Register(splat(0, "int32"))
                with loop(first, first + count, lanes // self.per_word) as word:
                    value = let((source + word * self.per_word).load())
                    total.value = value * value + total.value
                    largest.value = _larger(largest.value, value)
                halves = [_sum_of_half(let(total.value), half) for half in (0, 1)]
                most = let(tirx.reinterpret("float32", across_lanes(tirx.max, largest.value)))
                scale = _scale(halves, most, self._bounds(ROW_BOUNDS))
                (row + words + group).store(scale)
                squared_step.value += double(scale) * double(scale)
            with self._groups(words) as (group, first, count):
                factor = let(splat(inverse(let((row + words + group).scalar()))))
                with loop(first, first + count, lanes // self.per_word) as word:
                    value = (source + word * self.per_word).load()
                    rounded = as_int(value * factor + (ROUNDER + _UNSIGNED))
                    (row + word).store(as_float(tirx.Cast(f"int8x{lanes}", rounded)))
        return [let(single(tirx.sqrt(total.value))) for total in squared]

    def column_steps(self, panel: Pointer) -> Expr:
        """The root mean square of their groups' scales."""
        words, squares = self.worker.sizes.words, Register(double(self.worker.splat(0.0)))
        with self._groups(words) as (group, first, count):
            scales = panel + (first + group * GROUP_EXTRA_ROWS + count) * self.worker.isa.panel
            scale = let(double(scales.load()))
            squares.value = scale * scale + squares.value
        groups = self.worker.splat(double(chunks(words, self._group)))
        return single(tirx.sqrt(squares.value / groups))

    def pack_panel(self, read: Callable[[Expr], Expr], words: Expr, panel: Pointer) -> None:
        splat, width = self.worker.splat, self.worker.isa.panel
        with self._groups(words) as (group, first, count):
            halves, largest = [Register(splat(0.0)) for _ in range(2)], Register(splat(0, "int32"))
            with loop(first, first + count) as word:
                for i in range(self.per_word):
                    value = let(read(word * self.per_word + i))
                    halves[i // 2].value += value * value
                    largest.value = _larger(largest.value, value)
            most = let(as_float(largest.value))
            scale = _scale([half.value for half in halves], most, self._bounds(COLUMN_BOUNDS))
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
        self._clear(targets)
        with self._groups(self.worker.sizes.words) as group:
            place = let(group[1] + group[0] * GROUP_EXTRA_ROWS)
            self._add_group(rows, panel, *group, lambda word: prefetch(place + word), targets)

    def block(
        self,
        rows: Pointer,
        count: Expr,
        panel: Pointer,
        upcoming: Pointer,
        out: Pointer,
        stride: Expr,
        streams: Sequence[Stream] = (),
    ) -> None:
        isa, n = self.worker.isa, self.worker.sizes
        tiles, groups = divide(count, isa.tile_rows)[0], chunks(n.words, self._group)
        group_size = (self._group + GROUP_EXTRA_ROWS) * isa.panel
        # Each step fetches its own part of the following slice of weights.
        pace = chunks(group_size, tirx.max(tiles, index(1)) * self._group)
        at_once = SLICE_WORDS // self._group
        with loop(0, groups, at_once) as start:
            stop = let(least(start + at_once, groups))
            following = tirx.Select(
                stop == groups, upcoming.offset_in(panel), panel.offset + stop * group_size
            )
            fetched = Register(following)

            def run(top: Expr, bottom: Expr, height: int) -> None:
                with loop(top, bottom, height) as row:
                    starts = [(rows + (row + i) * n.row_stride).fixed() for i in range(height)]
                    targets = [(out + (row + i) * stride).fixed() for i in range(height)]
                    with when(start == 0):
                        self._clear(targets)
                    with self._groups(n.words, (start, stop)) as (group, first, words):
                        ahead = panel.take(fetched, pace * self._group)
                        for each in starts:
                            for at in range(0, self._group, CACHE_LINE_WORDS):
                                (each + (height * n.row_stride + first + at)).prefetch(level=1)

                        def prefetch(word: Expr) -> None:
                            (ahead + word * pace).prefetch()

                        self._add_group(starts, panel, group, first, words, prefetch, targets)

            run(0, tiles * isa.tile_rows, isa.tile_rows)
            run(tiles * isa.tile_rows, count, TAIL_ROWS)

    def _clear(self, targets: Sequence[Pointer]) -> None:
        for target in targets:
            for lane in range(0, self.worker.isa.panel, self.worker.isa.lanes):
                (target + lane).store(self.worker.splat(0.0))

    def _add_group(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        group: Expr,
        first: Expr,
        count: Expr,
        prefetch: Callable[[Expr], None],
        targets: Sequence[Pointer],
    ) -> None:
        isa, words = self.worker.isa, self.worker.sizes.words
        weights = (panel + (first + group * GROUP_EXTRA_ROWS) * isa.panel).fixed()
        tile = self.tile([row + first for row in rows], weights, count, prefetch=prefetch)
        scales = self._vectors(weights, count)
        for row, sums, target in zip(rows, tile, targets, strict=True):
            step = let((row + words + group).splat())
            for i, (total, scale) in enumerate(zip(sums, scales, strict=True)):
                place = target + i * isa.lanes
                place.store(total * scale * step + place.load())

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
