"""The int16 product by Winograd's inner-product identity. It gives the same bits as the plain loop.

    a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1

That trades a multiplication for two additions, which pays where only some vector units multiply.
Each step takes one word as it is and two as a pair, which keeps all of them busy. The last two
products are summed beforehand, into a *term* for each row and each column.

The sums may wrap round in int32 on the way, but the factors must fit int16. So a tile whose rows'
and columns' *peaks* add up to more takes all its words as they are.

The second-level cache is too slow for this loop, so a long sum is cut into slices. A block of rows
is packed as [slice][row][word], and then [row][note].
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from ...tir.builder import Expr, index, loop, when
from ..formats import NOTES, PEAK, STEP_WORDS, TERM
from .fetcher import Fetcher, Stream
from .functions import ROUNDER
from .product import TAIL_ROWS, Multiplier, Product, Sums
from .thread import (
    Pointer,
    Register,
    across_lanes,
    as_float,
    as_int,
    divide,
    intrinsic,
    lane_sum,
    lanes_of,
    least,
    let,
)

_LARGEST = 2**15 - 1


def _whole_steps(words: Expr) -> Expr:
    """How many of the words make whole steps. The others are left to the plain loop."""
    return let(divide(words, STEP_WORDS)[0] * STEP_WORDS)


def _sizes(words: Expr) -> Expr:
    """The absolute values of a vector's int16 halves, unsigned so that -32768 has one."""
    halves = let(as_int(words, 16))
    zero = tirx.Broadcast(tirx.const(0, "int16"), lanes_of(halves))
    return tirx.reinterpret(f"uint16x{lanes_of(halves)}", tirx.max(halves, zero - halves))


def _fenced(total: Expr) -> Expr:
    """LLVM would add a step's two products to each other first, and spill to hold them."""
    floats = as_float(total)
    return as_int(intrinsic(str(floats.ty.dtype), "llvm.arithmetic.fence", floats))


def _last_words(first: int, lanes: int) -> Expr:
    """All bits of the lanes that hold a step's last word, if the first lane has word `first`."""
    bits = [-int((first + lane + 1) % STEP_WORDS == 0) for lane in range(lanes)]
    return tirx.Shuffle([tirx.const(each, "int32") for each in bits], [*range(lanes)])


class _RowPacker:
    """Rounds a few rows, and works out their terms and a peak that they share."""

    def __init__(self, product: PairedProduct, factors: Sequence[Expr]) -> None:
        self._product, self._factors, splat = product, factors, product.worker.splat
        self._terms = [Register(splat(0, "int32")) for _ in factors]
        self._peak = Register(_sizes(splat(0.0)))

    def round(self, sources: Sequence[Pointer], rows: Sequence[Pointer], words: Expr) -> None:
        """The words must start at a step."""
        worker, lanes = self._product.worker, self._product.worker.isa.lanes
        whole, zero = _whole_steps(words), worker.splat(0, "int32")
        earlier = [Register(zero) for _ in rows]
        # The lanes that hold a step's last word. They change from one vector to the next.
        lasts = [Register(_last_words(i * lanes, lanes)) for i in range(STEP_WORDS)]
        with loop(0, words, lanes) as word:
            is_last, *later = (let(each.value) for each in lasts)
            for each, value in zip(lasts, (*later, is_last), strict=True):
                each.value = value
            is_last = let(tirx.Select(worker.first_lanes(whole - word), is_last, zero))
            for i, (source, row) in enumerate(zip(sources, rows, strict=True)):
                here = self._words(source + 2 * word, self._factors[i])
                (row + word).store(as_float(here), worker.first_lanes(words - word))
                before = tirx.Shuffle([earlier[i].value, here], [*range(lanes - 1, 2 * lanes - 1)])
                pair = let(before & is_last), let(here & is_last)
                self._terms[i].value = self._product._accumulate(self._terms[i].value, *pair)
                self._peak.value = tirx.max(self._peak.value, tirx.max(*map(_sizes, pair)))
                earlier[i].value = here

    def _words(self, source: Pointer, factor: Expr) -> Expr:
        lanes = source.lanes
        rounded = [as_int((source + at).load() * factor + ROUNDER, 16) for at in (0, lanes)]
        return let(as_int(as_float(tirx.Shuffle(rounded, [*range(0, 4 * lanes, 2)]))))

    def store_notes(self, notes: Sequence[Pointer]) -> None:
        peak = let(tirx.Cast("int32", across_lanes(tirx.max, self._peak.value)))
        for note, term in zip(notes, self._terms, strict=True):
            (note + TERM).store(tirx.reinterpret("float32", 0 - lane_sum(term.value)))
            (note + PEAK).store(tirx.reinterpret("float32", peak))


def _take_rows(start: Pointer, cursor: Register, count: int, stride: Expr) -> list[Pointer]:
    first = start.take(cursor, count * stride)
    return [first + i * stride for i in range(count)]


class PairedProduct(Product):
    def pack_rows(
        self,
        sources: Sequence[Pointer],
        squares: Sequence[Expr],
        rows: Sequence[Pointer],
        words: Expr,
    ) -> list[Expr]:
        """`words` need not be whole vectors here."""
        notes = [row + words for row in rows]
        steps, factors = self._measure_rows(sources, squares, words, notes)
        packer = _RowPacker(self, factors)
        packer.round(sources, rows, words)
        packer.store_notes(notes)
        return steps

    def note_columns(
        self, columns: Pointer, words: Expr, stride: Expr, notes: Pointer, largest: int = 0
    ) -> None:
        splat = self.worker.splat
        term, peak = Register(splat(0, "int32")), Register(_sizes(splat(0.0)))
        with loop(0, _whole_steps(words), STEP_WORDS) as word:
            pair = [let((columns + (word + i) * stride).load()) for i in (1, 2)]
            term.value = self._accumulate(term.value, *pair)
            peak.value = tirx.max(peak.value, tirx.max(*map(_sizes, pair)))
        halves, low = let(as_int(as_float(peak.value))), splat(2**16 - 1, "int32")
        larger = tirx.max((halves >> splat(16, "int32")) & low, halves & low)
        (notes + TERM * stride).store(as_float(splat(0, "int32") - term.value))
        (notes + PEAK * stride).store(as_float(splat(largest, "int32") if largest else larger))

    def pack_into(
        self,
        blocks: Sequence[Pointer],
        row: Expr,
        sources: Sequence[Pointer],
        squares: Sequence[Expr],
    ) -> list[Expr]:
        n = self.worker.sizes
        notes = [self._notes(block) + row * len(NOTES) for block in blocks]
        steps, factors = self._measure_rows(sources, squares, n.words, notes)
        packer = _RowPacker(self, factors)
        with loop(0, n.words, n.slice) as start:
            words = let(least(n.slice, n.words - start))
            rows = [(block + start * n.block + row * n.slice).fixed() for block in blocks]
            packer.round([source + start * self.per_word for source in sources], rows, words)
        packer.store_notes(notes)
        return steps

    def multiplier(self, panel: Pointer, words: Expr, word_stride: int = 1) -> Multiplier:
        room = self._room(panel, words)

        def multiply(rows: Sequence[Pointer], notes: Sequence[Pointer]) -> list[list[Expr]]:
            fits, sums = self._fits(notes, room, word_stride), self._zeros(len(rows))
            with when(fits):
                self._start_from_terms(sums, notes, panel, words, word_stride)
            self._add(sums, rows, word_stride, panel, fits, words)
            return self._as_floats(sums)

        return multiply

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
        tiles, room = divide(count, isa.paired_rows)[0], self._room(panel, n.words)
        # A panel's notes lie at its end, but are read first.
        (upcoming + n.words * isa.panel).prefetch_run(len(NOTES) * isa.panel)
        fetcher, all_notes = Fetcher(self.worker, tiles, streams), self._notes(rows)
        with loop(0, n.words, n.slice) as start:
            words = let(least(n.slice, n.words - start))
            weights, is_last = panel + start * isa.panel, start + words == n.words
            following = tirx.Select(is_last, upcoming.offset, weights.offset + words * isa.panel)
            fetcher.start_slice(replace(panel, offset=following), words)
            # Running positions, since multiplying them out for each tile would show in the time.
            cursors = [(x, Register(x.offset)) for x in (rows + start * n.block, all_notes, out)]

            def run(top: Expr, bottom: Expr, height: int) -> None:
                with loop(top, bottom, height):
                    steps = n.slice, len(NOTES), stride
                    starts, notes, targets = (
                        _take_rows(*cursor, height, step)
                        for cursor, step in zip(cursors, steps, strict=True)
                    )
                    fits, sums = self._fits(notes, room), self._zeros(height)
                    with when(tirx.all(start == 0, fits)):
                        self._start_from_terms(sums, notes, panel, n.words)
                    with when(start > 0):
                        self._resume(sums, targets)
                    self._add(sums, starts, 1, weights, fits, words, fetcher.for_tile(starts))
                    with when(is_last):
                        self._store_scaled(self._as_floats(sums), notes, panel, targets)
                    with when(tirx.Not(is_last)):
                        self._suspend(sums, targets)

            run(0, tiles * isa.paired_rows, isa.paired_rows)
            run(tiles * isa.paired_rows, count, TAIL_ROWS)

    def _suspend(self, sums: Sums, targets: Sequence[Pointer]) -> None:
        """Between slices the sums wait in their results' places, as integers."""
        for totals, target in zip(sums, targets, strict=True):
            for i, total in enumerate(totals):
                (target + i * target.lanes).store(as_float(total.value))

    def _resume(self, sums: Sums, targets: Sequence[Pointer]) -> None:
        for totals, target in zip(sums, targets, strict=True):
            for total, vector in zip(totals, self._vectors(target, 0), strict=True):
                total.value = as_int(vector)

    def _notes(self, block: Pointer) -> Pointer:
        n = self.worker.sizes
        return (block + n.block * (n.row_stride - len(NOTES))).fixed()

    def _room(self, panel: Pointer, words: Expr) -> Expr:
        """The largest peak that a row may have beside this panel."""
        peaks = functools.reduce(tirx.max, map(as_int, self._vectors(panel, words + PEAK)))
        return let(_LARGEST - across_lanes(tirx.max, peaks))

    def _fits(self, notes: Sequence[Pointer], room: Expr, stride: int = 1) -> Expr:
        peaks = (tirx.reinterpret("int32", (note + PEAK * stride).scalar()) for note in notes)
        return let(functools.reduce(tirx.max, peaks) <= room)

    def _zeros(self, rows: int) -> Sums:
        zero = self.worker.splat(0, "int32")
        return [[Register(zero) for _ in range(self.worker.isa.tile_vectors)] for _ in range(rows)]

    def _start_from_terms(
        self, sums: Sums, notes: Sequence[Pointer], panel: Pointer, words: Expr, stride: int = 1
    ) -> None:
        columns = self._vectors(panel, words + TERM)
        for note, totals in zip(notes, sums, strict=True):
            term = let(as_int((note + TERM * stride).splat()))
            for total, column in zip(totals, columns, strict=True):
                total.value = term + as_int(column)

    def _add(
        self,
        sums: Sums,
        rows: Sequence[Pointer],
        stride: int,
        panel: Pointer,
        fits: Expr,
        words: Expr,
        prefetch: Callable[[Expr], None] = lambda word: None,
    ) -> None:
        """Add the words by steps if the tile `fits`, and all others one by one."""
        paired = let(tirx.Select(fits, _whole_steps(words), index(0)))
        with loop(0, paired, STEP_WORDS) as word:
            prefetch(word)
            first, second = (self._vectors(panel, word + i) for i in (1, 2))
            for row, totals in zip(rows, sums, strict=True):
                a0, a1 = (let(as_int((row + (word + i) * stride).splat(), 16)) for i in (1, 2))
                for total, b0, b1 in zip(totals, first, second, strict=True):
                    factors = a0 + as_int(b1, 16), a1 + as_int(b0, 16)
                    total.value = self._dot(self.worker.isa.dot, total.value, *factors)
                    if not self.worker.isa.dot_accumulates:
                        total.value = _fenced(total.value)
            self._add_word(sums, [row + word * stride for row in rows], panel, word)
        with loop(paired, words) as word:
            prefetch(word)
            self._add_word(sums, [row + word * stride for row in rows], panel, word)
