"""The sizes of packed rows, and how a product's blocks of them are shared among threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, index, loop, when
from ..formats import NOTES, VALUES_PER_WORD, Arithmetic, extra_words, panel_rows
from ..isa import InstructionSet
from .claims import claimed
from .thread import CACHE_LINE_WORDS, Register, Worker, chunks, divide, least, let

# The paired product adds up so many words of a panel at a time, which fit the first-level cache.
# They are whole vectors and whole steps.
SLICE_WORDS, MAX_UNSLICED_WORDS = 96, 128
MANY_BLOCKS = 16


def row_words(isa: InstructionSet, arithmetic: Arithmetic, values: int) -> int:
    """The words that `values` take, padded with zeros to whole vectors."""
    return round_up(values, isa.lanes) // VALUES_PER_WORD[arithmetic]


def row_stride(words: int) -> int:
    """Room for so many words. An odd count of cache lines avoids set conflicts."""
    return (ceil_div(words, CACHE_LINE_WORDS) | 1) * CACHE_LINE_WORDS


def packed_sizes(
    isa: InstructionSet, arithmetic: Arithmetic, values: int, slice_words: int = SLICE_WORDS
) -> dict[str, int]:
    """The run-time sizes that a product of rows of so many values reads.

    A block has `row_stride` words for each of its rows, however it arranges them.
    """
    words = row_words(isa, arithmetic, values)
    sizes = dict(words=words, panel_rows=panel_rows(arithmetic, words))
    if not isa.pairs(arithmetic):
        return sizes | dict(row_stride=row_stride(words + extra_words(arithmetic, words)))
    size = round_up(words, isa.lanes) if words <= MAX_UNSLICED_WORDS else slice_words
    stride = round_up(words, size) + len(NOTES)
    return sizes | dict(row_stride=stride, slice=size, paired_rows=isa.paired_rows)


def even_block(isa: InstructionSet, arithmetic: Arithmetic, rows: int, limit: int) -> int:
    """The size, near `limit` at most, that cuts `rows` into equal blocks of whole tiles."""
    return round_up(ceil_div(rows, ceil_div(rows, limit)), isa.rows_for(arithmetic))


@contextmanager
def blocks_and_strips(
    worker: Worker, rows: Expr, pack_block: Callable[[Expr, Expr], None]
) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
    """Share out the (block of rows, panel of columns) pairs, and go through them by strips.

    Threads so divide tall products by rows and wide ones by columns. Each packs a block when it
    meets it. Yields the block's first row and row count, and the strip's first and last column.
    """
    n, width = worker.sizes, worker.isa.panel
    panels = chunks(n.columns, width)
    blocks, packed = chunks(rows, n.block), Register(index(-1))
    # Where blocks are many, each goes to one thread whole, and so is packed only once.
    unit = let(tirx.Select(blocks >= MANY_BLOCKS * worker.count, panels, index(1)))
    at_once = chunks(n.strip, width * unit)
    with claimed(worker, divide(blocks * panels, unit)[0], at_once) as run:
        start, stop = (let(each * unit) for each in run)
        with when(start < stop), loop(divide(start, panels)[0], chunks(stop, panels)) as block:
            first_row = let(block * n.block)
            count = let(least(n.block, rows - first_row))
            with when(block != packed.value):
                packed.value = block
                pack_block(first_row, count)
            left = let(tirx.max(start - block * panels, index(0)) * width)
            right = let(least((stop - block * panels) * width, n.columns))
            with loop(left, right, n.strip) as column:
                yield first_row, count, column, let(least(column + n.strip, right))
