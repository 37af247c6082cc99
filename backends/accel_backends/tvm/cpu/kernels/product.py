"""The register-tiled matrix product under GEMM, Winograd and attention, in int16 or fp32.

The left operand is packed by rows, whose words are broadcast. The right one is packed by columns,
which lie along the vector lanes. `formats` describes both.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ...tir.builder import Expr, index, loop, when
from ..formats import LEAST_SCALE, NORM, VALUES_PER_WORD, Arithmetic
from .fetcher import Stream
from .functions import ROUNDER
from .thread import (
    Pointer,
    Register,
    Worker,
    as_float,
    as_int,
    chunks,
    divide,
    double,
    intrinsic,
    lane_sum,
    let,
    like,
    single,
)

TAIL_ROWS = 2
STEPS_AHEAD = 8
# The noise of a sum in fp32, over the norms of its row and its column.
_FP32_NOISE = 4e-8

Sums = list[list[Register]]
# Takes a few rows and where their notes lie, and gives their unscaled sums with a panel.
Multiplier = Callable[[Sequence[Pointer], Sequence[Pointer]], list[list[Expr]]]


def at_least_unless_zero(floor: float, value: Expr) -> Expr:
    """In this order of operands a NaN stays a NaN."""
    value = let(value)
    zero = like(value, 0)
    return let(tirx.max(tirx.Select(value > zero, like(value, floor), zero), value))


def inverse(scale: Expr) -> Expr:
    """It is finite for the scale of zeros too."""
    return let(like(scale, 1) / tirx.max(like(scale, LEAST_SCALE), scale))


def is_out_of_range(squares: Expr) -> Expr:
    """Whether a sum of squares in fp32 may have underflowed or overflowed."""
    return tirx.Or(squares < like(squares, 1e-30), squares > like(squares, 1e38))


def _scale_of(wide_squares: Expr) -> Expr:
    """For a sum of squares in float64."""
    scale = tirx.sqrt(wide_squares) * like(wide_squares, 1 / NORM)
    return let(single(at_least_unless_zero(LEAST_SCALE, scale)))


@dataclass(frozen=True)
class Product:
    """A row's or a column's *step* is the unit to which it is rounded, which is its scale.

    fp32 has none, but if it is `measured` it works out those that int16 would have.
    """

    worker: Worker
    arithmetic: Arithmetic
    measured: bool = False

    @property
    def noise(self) -> float:
        """The deviation of a sum's rounding error, over its row's step and its column's."""
        return NORM / math.sqrt(6) if self.scaled else _FP32_NOISE * NORM**2

    @property
    def per_word(self) -> int:
        return VALUES_PER_WORD[self.arithmetic]

    @property
    def scaled(self) -> bool:
        return self.arithmetic != "fp32"

    def word(self, values: Sequence[Expr]) -> Expr:
        """Join `per_word` vectors, already scaled, into one vector of words."""
        if not self.scaled:
            return values[0]
        bits, splat = 32 // self.per_word, functools.partial(self.worker.splat, dtype="int32")
        *lower, word = (as_int(value + ROUNDER) for value in values)
        for rounded in reversed(lower):
            word = (word << splat(bits)) | (rounded & splat(2**bits - 1))
        return as_float(word)

    def add_halves(self, total: Expr, words: Expr) -> Expr:
        """Add both int16 values of each word to its lane of `total`."""
        ones = as_int(self.worker.splat(0x00010001, "int32"), 16)
        return self._dot(self.worker.isa.dot, total, as_int(words, 16), ones)

    def pack_rows(
        self,
        sources: Sequence[Pointer],
        squares: Sequence[Expr],
        rows: Sequence[Pointer],
        words: Expr,
    ) -> list[Expr]:
        """Pack rows of floats, given each one's squares summed lane by lane. Return their steps."""
        steps, factors = self._measure_rows(sources, squares, words, [row + words for row in rows])
        lanes = self.worker.isa.lanes
        with loop(0, words, lanes // self.per_word) as word:
            for i, (source, row) in enumerate(zip(sources, rows, strict=True)):
                value = (source + word * self.per_word).load()
                if self.scaled:
                    rounded = as_int(value * factors[i] + ROUNDER)
                    value = as_float(tirx.Cast(f"int16x{lanes}", rounded))
                (row + word).store(value)
        return steps

    def pack_into(
        self,
        blocks: Sequence[Pointer],
        row: Expr,
        sources: Sequence[Pointer],
        squares: Sequence[Expr],
    ) -> list[Expr]:
        """Pack each source as that row of its own block, as `block` reads it."""
        n = self.worker.sizes
        rows = [(block + row * n.row_stride).fixed() for block in blocks]
        return self.pack_rows(sources, squares, rows, n.words)

    def _measure_rows(
        self,
        sources: Sequence[Pointer],
        squares: Sequence[Expr],
        words: Expr,
        notes: Sequence[Pointer],
    ) -> tuple[list[Expr], list[Expr]]:
        """Note each row's scale. Return the steps, and vectors of their inverses."""
        steps = [
            self._row_step(source, total, words)
            for source, total in zip(sources, squares, strict=True)
        ]
        if not self.scaled:
            return steps, []
        for note, step in zip(notes, steps, strict=True):
            note.store(step)
        return steps, [let(self.worker.splat(inverse(step))) for step in steps]

    def _row_step(self, source: Pointer, squares: Expr, words: Expr) -> Expr:
        if not (self.scaled or self.measured):
            return single(0)
        total, lanes = lane_sum(squares), self.worker.isa.lanes
        step = Register(tirx.sqrt(total) * (1 / NORM))
        with when(is_out_of_range(total)):
            count = chunks(words * self.per_word, lanes)
            wide = self._wide_squares(lambda i: (source + i * lanes).load(), count)
            step.value = _scale_of(lane_sum(wide))
        return let(step.value)

    def _wide_squares(self, read: Callable[[Expr], Expr], count: Expr) -> Expr:
        """Summed lane by lane in float64, which no square of an fp32 value can leave."""
        squares = Register(double(self.worker.splat(0.0)))
        with loop(count) as i:
            value = let(double(read(i)))
            squares.value = value * value + squares.value
        return let(squares.value)

    def pack_columns(
        self, read: Callable[[Expr], Expr], words: Expr, panel: Pointer, stride: Expr
    ) -> Expr:
        """Pack one vector of columns, whose rows `read` gives, and return their scales."""
        scale = factor = self.worker.splat(1.0)
        if self.scaled or self.measured:
            scale = _scale_of(self._wide_squares(read, words * self.per_word))
            factor = inverse(scale) if self.scaled else factor
        with loop(words) as word:
            values = [read(word * self.per_word + i) * factor for i in range(self.per_word)]
            (panel + word * stride).store(self.word(values))
        return scale

    def column_steps(self, panel: Pointer) -> Expr:
        """Those of one vector of a panel of weights."""
        return (panel + self.worker.sizes.words * self.worker.isa.panel).load()

    def pack_panel(self, read: Callable[[Expr], Expr], words: Expr, panel: Pointer) -> None:
        """Pack one vector of a panel of weights, scales and all."""
        width = self.worker.isa.panel
        (panel + words * width).store(self.pack_columns(read, words, panel, width))

    def note_columns(
        self, columns: Pointer, words: Expr, stride: Expr, notes: Pointer, largest: int = 0
    ) -> None:
        """Add what `multiplier` needs to the notes of one vector of columns.

        `largest` is a bound on their values, if one is known.
        """

    def multiplier(self, panel: Pointer, words: Expr, word_stride: int = 1) -> Multiplier:
        """For a short sum, whose panel is in the cache."""
        return lambda rows, notes: self.tile(rows, panel, words, word_stride)

    def tile(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        words: Expr,
        word_stride: int = 1,
        prefetch: Callable[[Expr], None] = lambda word: None,
    ) -> list[list[Expr]]:
        """Multiply a few rows by a panel in registers. The sums come back as unscaled floats."""
        first = self._first_sums(panel, words)
        sums = [[Register(vector) for vector in first] for _ in rows]
        # If this is unrolled, LLVM interleaves the steps and spills the sums.
        with loop(words) as word:
            prefetch(word)
            self._add_word(sums, [row + word * word_stride for row in rows], panel, word)
        return self._as_floats(sums)

    def _add_word(self, sums: Sums, rows: Sequence[Pointer], panel: Pointer, word: Expr) -> None:
        """`rows` point at that word."""
        right = self._vectors(panel, word)
        for row, totals in zip(rows, sums, strict=True):
            left = let(row.splat())
            for total, vector in zip(totals, right, strict=True):
                total.value = self._accumulate(total.value, left, vector)

    def _vectors(self, panel: Pointer, word: Expr) -> list[Expr]:
        isa = self.worker.isa
        start = panel + word * isa.panel
        return [let((start + lane).load()) for lane in range(0, isa.panel, isa.lanes)]

    def store_tile(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        prefetch: Callable[[Expr], None],
        targets: Sequence[Pointer],
    ) -> None:
        """Multiply a few packed rows by a panel of weights, and store the scaled sums."""
        words = self.worker.sizes.words
        tile = self.tile(rows, panel, words, prefetch=prefetch)
        self._store_scaled(tile, [row + words for row in rows], panel, targets)

    def _store_scaled(
        self,
        tile: Sequence[Sequence[Expr]],
        notes: Sequence[Pointer],
        panel: Pointer,
        targets: Sequence[Pointer],
    ) -> None:
        isa, words = self.worker.isa, self.worker.sizes.words
        scales = self._vectors(panel, words) if self.scaled else []
        for note, sums, target in zip(notes, tile, targets, strict=True):
            step = let(note.splat())
            for i, total in enumerate(sums):
                (target + i * isa.lanes).store(total * scales[i] * step if scales else total)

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
        """Multiply `count` packed rows by a panel of weights, while fetching the upcoming panel.

        This loop leaves the `streams` to the processor.
        """
        isa, n = self.worker.isa, self.worker.sizes
        whole, _ = divide(count, isa.tile_rows)
        # Each tile fetches its own part of the upcoming panel, so memory is never idle or swamped.
        pace = chunks(isa.panel, tirx.max(whole, index(1)))

        def run(start: Expr, stop: Expr, height: int) -> None:
            with loop(start, stop, height) as row:
                ahead = (upcoming + divide(row, isa.tile_rows)[0] * n.panel_rows * pace).fixed()

                def prefetch(word: Expr) -> None:
                    (ahead + word * pace).prefetch()
                    # A long panel outgrows the first-level cache.
                    (panel + (word + STEPS_AHEAD) * isa.panel).prefetch(level=1)

                starts = [(rows + (row + i) * n.row_stride).fixed() for i in range(height)]
                targets = [out + (row + i) * stride for i in range(height)]
                self.store_tile(starts, panel, prefetch, targets)

        run(0, whole * isa.tile_rows, isa.tile_rows)
        run(whole * isa.tile_rows, count, TAIL_ROWS)

    def _first_sums(self, panel: Pointer, words: Expr) -> list[Expr]:
        zero = self.worker.splat(0, "int32" if self.scaled else "float32")
        return [zero] * self.worker.isa.tile_vectors

    def _accumulate(self, total: Expr, left: Expr, right: Expr) -> Expr:
        if not self.scaled:
            return left * right + total
        return self._dot(self.worker.isa.dot, total, as_int(left, 16), as_int(right, 16))

    def _dot(self, instruction: str, total: Expr, *operands: Expr) -> Expr:
        dtype, name = str(total.ty.dtype), f"llvm.x86.{instruction}"
        if self.worker.isa.dot_accumulates:
            return intrinsic(dtype, name, total, *operands)
        return total + intrinsic(dtype, name, *operands)

    def _as_floats(self, sums: Sums) -> list[list[Expr]]:
        return [[self._as_float(total.value) for total in totals] for totals in sums]

    def _as_float(self, total: Expr) -> Expr:
        return tirx.Cast(f"float32x{self.worker.isa.lanes}", total)
