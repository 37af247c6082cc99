"""Packs attention's keys and values a block at a time: K by rows, and V by columns.

Keys often share a large offset, which would take up the integers' range. Softmax ignores what all
keys have in common, so the mean of a sample of them is taken away first.
"""

from dataclasses import dataclass

from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, loop
from ..formats import NOTES, VALUES_PER_WORD, Arithmetic, extra_words
from ..isa import InstructionSet
from .arithmetics import product_in
from .blocks import row_words
from .thread import Pointer, Register, Worker, chunks, divide, least, let, single

SAMPLED_KEYS = 32
# A head's rows lie too far apart for the processor to fetch them by itself.
KEYS_AHEAD = 12


@dataclass(frozen=True)
class Layout:
    """One packed block: K as [key][word, note], V as [word, note][channel], K's largest scale."""

    isa: InstructionSet
    arithmetic: Arithmetic
    key_size: int
    value_size: int
    key_block: int

    @property
    def value_arithmetic(self) -> Arithmetic:
        """In 8 bits, the many faint weights of a long sequence would round to nothing."""
        return "int16" if self.arithmetic == "int8" else self.arithmetic

    @property
    def key_words(self) -> int:
        if self.isa.pairs(self.arithmetic):
            return self.used_key_words
        return row_words(self.isa, self.arithmetic, self.key_size)

    @property
    def key_stride(self) -> int:
        return self.key_words + extra_words(self.arithmetic, self.key_words)

    @property
    def key_rows(self) -> int:
        """With the copies of the last key that fill its tile."""
        return round_up(self.key_block, self.isa.rows_for(self.arithmetic))

    @property
    def used_key_words(self) -> int:
        return ceil_div(self.key_size, VALUES_PER_WORD[self.arithmetic])

    @property
    def value_stride(self) -> int:
        return round_up(self.value_size, self.isa.lanes)

    @property
    def values(self) -> int:
        return round_up(self.key_rows * self.key_stride, self.isa.lanes)

    @property
    def value_scales(self) -> int:
        words = self.key_block // VALUES_PER_WORD[self.value_arithmetic]
        return self.values + words * self.value_stride

    @property
    def key_step(self) -> int:
        return self.value_scales + len(NOTES) * self.value_stride

    @property
    def size(self) -> int:
        return self.key_step + self.isa.lanes


@dataclass(frozen=True)
class PackKeys:
    arithmetic: Arithmetic
    key_size: int
    value_size: int
    key_block: int

    def emit(self, worker: Worker) -> None:
        n, lanes, centre = worker.sizes, worker.isa.lanes, worker.scratch["centre"]
        layout = Layout(worker.isa, self.arithmetic, self.key_size, self.value_size, self.key_block)
        keys, values = (product_in(worker, x) for x in (self.arithmetic, layout.value_arithmetic))
        height, padded = worker.isa.rows_for(self.arithmetic), round_up(self.key_size, lanes)
        at_once = height if worker.isa.pairs(self.arithmetic) else 1
        with loop(*worker.share(n.batch * n.heads * n.blocks)) as task:
            sequence, block = divide(task, n.blocks)
            batch, head = divide(sequence, n.heads)
            out, first = worker.tensors["out"].row(sequence, block), let(block * self.key_block)
            count = let(least(self.key_block, n.keys - first))

            def token(name: str, key: Expr, size: int) -> Pointer:
                """The last key is repeated to fill a tile or a word. Its copies get no weight."""
                return worker.tensors[name].row(batch, first + least(key, count - 1)) + head * size

            if keys.scaled:
                self._find_centre(worker, batch, head)
            coarsest = Register(single(0))
            with loop(0, chunks(count, height) * height, at_once) as key:
                staged = [worker.scratch["rows"] + i * padded for i in range(at_once)]
                sources = [token("k", key + i, self.key_size) for i in range(at_once)]
                for i in range(at_once):
                    token("k", key + i + KEYS_AHEAD, self.key_size).prefetch_run(self.key_size)
                    token("v", key + i, self.value_size).prefetch_run(self.value_size)
                squares = [Register(worker.splat(0.0)) for _ in sources]
                with worker.columns(0, self.key_size, self.key_size % lanes != 0) as (at, mask):
                    for source, row, total in zip(sources, staged, squares, strict=True):
                        value = (source + at).load(mask)
                        value = let(value - (centre + at).load() if keys.scaled else value)
                        (row + at).store(value)
                        total.value = value * value + total.value
                rows = [out + (key + i) * layout.key_stride for i in range(at_once)]
                totals = [total.value for total in squares]
                for step in keys.pack_rows(staged, totals, rows, layout.key_words):
                    coarsest.value = tirx.max(coarsest.value, step)
            (out + layout.key_step).store(coarsest.value)
            with worker.columns(0, self.value_size, self.value_size % lanes != 0) as (at, mask):
                words = chunks(count, values.per_word)
                columns, notes = out + layout.values + at, out + layout.value_scales + at
                scales = values.pack_columns(
                    lambda key: (token("v", key, self.value_size) + at).load(mask),
                    words,
                    columns,
                    layout.value_stride,
                )
                notes.store(scales)
                values.note_columns(columns, words, layout.value_stride, notes)

    def _find_centre(self, worker: Worker, batch: Expr, head: Expr) -> None:
        with worker.columns(0, self.key_size, self.key_size % worker.isa.lanes != 0) as (at, mask):
            total = Register(worker.splat(0.0))
            with loop(SAMPLED_KEYS) as sample:
                key, _ = divide((2 * sample + 1) * worker.sizes.keys, 2 * SAMPLED_KEYS)
                source = worker.tensors["k"].row(batch, key) + head * self.key_size
                total.value += (source + at).load(mask)
            (worker.scratch["centre"] + at).store(total.value * (1 / SAMPLED_KEYS))
