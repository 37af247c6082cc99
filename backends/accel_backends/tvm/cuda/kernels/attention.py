"""Flash attention on tensor cores: softmax(scale Q Kᵀ + mask) V, a block of keys at a time.

A warp owns 16 queries. Their scores come out of the first product in the layout that the second
takes as its left operand, so they never leave the registers. V is copied in during the first
product, and the next K during the second. A wide head's values are split among several blocks,
each of which works out the scores again. Tensors are (batch, token, head * channel).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

import numpy as np
from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, let, when
from ...tir.formula import LOG2_E
from .launch import MAX_STATIC_BYTES, Launch
from .tensor_cores import (
    CHUNK,
    HALVES,
    OPERAND_DTYPE,
    VALUES_PER_WORD,
    Arithmetic,
    Fragment,
    accumulate,
    await_copies,
    close_group,
    load_matrices,
    right_halves,
    start_copy,
)
from .thread import (
    WARP,
    Pointer,
    Registers,
    Thread,
    across_lanes,
    as_word,
    barrier,
    divide,
    exp2,
    loop,
    pair,
    real,
    shared,
    unrolled,
    word,
)

LOWEST = float(np.finfo(np.float32).min)
# A thread has registers for this many channels of its queries, and as many of their results.
MAX_HELD = 160
MAX_KEY_SIZE = 512


def supports(key_size: int, value_size: int) -> bool:
    step = 8 if key_size <= MAX_HELD else 16
    return key_size <= MAX_KEY_SIZE and key_size % step == value_size % 8 == 0


@dataclass(frozen=True)
class Blocking:
    """The schedule: the warps of a block, and the keys that they take at a time."""

    warps: int
    keys: int


@dataclass(frozen=True)
class Head:
    """A head's sizes, and how they lie in shared memory."""

    arithmetic: Arithmetic
    key_size: int
    value_size: int

    @property
    def per_word(self) -> int:
        return VALUES_PER_WORD[self.arithmetic]

    @property
    def splits(self) -> int:
        return ceil_div(self.value_size, MAX_HELD)

    @property
    def channels(self) -> int:
        """The channels of V that one block takes."""
        return round_up(ceil_div(self.value_size, self.splits), 8)

    @property
    def key_words(self) -> int:
        return round_up(self.key_size // self.per_word, 2 * CHUNK)

    @property
    def value_words(self) -> int:
        return round_up(self.channels, 16) // self.per_word

    @property
    def blockings(self) -> list[Blocking]:
        """Those that fit, with the default first."""
        bytes_per_key = 4 * (_pitch(self.key_words) + _pitch(self.value_words))
        # The scores of 64 keys would push the widest heads out of the registers.
        halves = [64, 32, 16] if self.channels < 128 else [32, 64, 16]
        counts = halves if self.arithmetic in HALVES else [16, 32]
        fitting = [keys for keys in counts if keys * bytes_per_key <= MAX_STATIC_BYTES]
        return [Blocking(warps, keys) for keys in fitting for warps in (4, 8, 2)]


def _pitch(words: int) -> int:
    """An odd number of chunks, which puts eight rows in different banks."""
    return words + CHUNK


@dataclass(frozen=True)
class Attention:
    head: Head
    blocking: Blocking
    scale: float
    masked: bool

    @property
    def threads(self) -> int:
        return WARP * self.blocking.warps

    def emit(self, thread: Thread) -> None:
        n, head, count = thread.sizes, self.head, self.blocking.keys
        rest, block = divide(thread.block, n.query_blocks)
        rest, split = divide(rest, head.splits)
        batch, number = divide(rest, n.heads)
        top = let((block * self.blocking.warps + thread.warp) * 16 + thread.lane // 4)
        queries = [let(tirx.min(top + 8 * half, n.queries - 1)) for half in range(2)]
        first_channel = let(split * head.channels)
        channels = let(tirx.min(head.value_size - first_channel, head.channels))
        value_column = number * head.value_size + first_channel
        key_place = batch, number * head.key_size, head.key_size
        keys, fetch_keys = self._stream(thread, "k", head.key_words, *key_place)
        values, fetch_values = self._stream(
            thread, "v", head.value_words, batch, value_column, channels
        )
        fetch_keys(0)
        score = self._scorer(thread, keys, batch, number, queries)
        sums = Registers(head.channels // 2, fill=0)
        maxima, totals = Registers(2, fill=LOWEST), Registers(2, fill=0)
        with loop(0, n.keys, count) as first:
            await_copies()
            barrier()
            fetch_values(first)
            scores = score()
            await_copies()
            barrier()
            fetch_keys(first + count)
            self._mask(thread, scores, batch, number, queries, first)
            self._soften(scores, sums, maxima, totals)
            self._mix(thread, scores, values, sums)
        await_copies()
        for half, query in enumerate(queries):
            total = across_lanes(add, totals[half], 4)
            # As in PyTorch, a query that may see no key gives zeros.
            share = let(tirx.Select(tirx.EQ(total, real(0)), real(0), 1.0 / total))
            out = thread.tensors["out"].row(batch, query) + value_column
            with unrolled(head.channels // 8) as tile:
                channel = let(8 * tile + thread.lane % 4 * 2)
                inside = tirx.all(top + 8 * half < n.queries, channel < channels)
                both = sums.run(4 * tile + 2 * half, 2)
                (out + channel).store([value * share for value in both], where=inside)

    def _stream(
        self, thread: Thread, name: str, words: int, batch: Expr, column: Expr, size: Expr
    ) -> tuple[Any, Callable[[Expr], None]]:
        """A buffer for a block of K or V, and a function that starts to fill it from a key on."""
        chunks, count = words // CHUNK, self.blocking.keys
        memory = shared(count * _pitch(words))

        def fetch(first: Expr) -> None:
            with unrolled(ceil_div(count * chunks, self.threads)) as turn:
                key, chunk = divide(turn * self.threads + thread.number, chunks)
                channel = chunk * (CHUNK * self.head.per_word)
                source = thread.tensors[name].row(batch, first + key) + (column + channel)
                inside = tirx.all(first + key < thread.sizes.keys, channel < size)
                with when(key < count):
                    start_copy(memory, key * _pitch(words) + chunk * CHUNK, source, inside)
            close_group()

        return memory, fetch

    def _scorer(
        self, thread: Thread, keys: Any, batch: Expr, number: Expr, queries: Sequence[Expr]
    ) -> Callable[[], Registers]:
        """Return a function that multiplies the queries by the keys now in shared memory."""
        head, pitch, lane = self.head, _pitch(self.head.key_words), thread.lane
        column = number * head.key_size + lane % 4 * head.per_word
        rows: list[Pointer] = [thread.tensors["q"].row(batch, query) + column for query in queries]

        def load(at: Expr, chunks: int = 2) -> Fragment:
            starts = (row + (at + i * CHUNK) * head.per_word for i in range(chunks) for row in rows)
            words = [start.words(1)[0] for start in starts]
            return Fragment.of(head.arithmetic, words + [word(0)] * (4 - len(words)))

        def step(scores: Registers, at: Expr, left: Fragment) -> None:
            for key in range(0, self.blocking.keys, 16):
                words = load_matrices(keys, (key + lane % 16) * pitch + at + lane // 16 * CHUNK)
                for half, right in enumerate(right_halves(head.arithmetic, words)):
                    accumulate(head.arithmetic, scores, key // 8 + half, left, right)

        held: dict[int, Fragment] = {}
        if head.arithmetic in HALVES and head.key_size <= MAX_HELD:
            used = head.key_size // head.per_word
            held = {at: load(at, min(2, (used - at) // CHUNK)) for at in range(0, used, 2 * CHUNK)}

        def score() -> Registers:
            scores = Registers(self.blocking.keys // 2, fill=0)
            for at, left in held.items():
                step(scores, at, left)
            if not held:
                with loop(0, head.key_words, 2 * CHUNK, unroll=2) as at:
                    step(scores, at, load(at))
            return scores

        return score

    def _mask(
        self,
        thread: Thread,
        scores: Registers,
        batch: Expr,
        number: Expr,
        queries: Sequence[Expr],
        first: Expr,
    ) -> None:
        """Scale the scores, add the mask, and rule out the keys past the last."""
        n, count = thread.sizes, self.blocking.keys

        def key_of(cell: Expr) -> Expr:
            return first + cell // 4 * 8 + thread.lane % 4 * 2 + cell % 2

        with unrolled(count // 2) as cell:
            scores[cell] *= self.scale * LOG2_E / self._unit
            if self.masked:
                query = tirx.Select(cell % 4 < 2, *queries)
                row = thread.tensors["mask"].row(batch, number * n.mask_head + query * n.mask_query)
                [bias] = (row + tirx.min(key_of(cell), n.keys - 1)).load()
                scores[cell] += bias
        with when(first + count > n.keys), unrolled(count // 2) as cell:
            scores[cell] = tirx.Select(key_of(cell) < n.keys, scores[cell], real(-math.inf))

    @property
    def _unit(self) -> float:
        """The factor from a score to a base-2 exponent. A mask's lowest value would overflow."""
        return LOG2_E if self.masked else 1.0

    def _soften(
        self, scores: Registers, sums: Registers, maxima: Registers, totals: Registers
    ) -> None:
        """Turn scores into weights, and bring the earlier blocks to the new maximum."""
        for half in range(2):
            cells = [
                at + 2 * half + i for at in range(0, self.blocking.keys // 2, 4) for i in (0, 1)
            ]
            largest = maxima[half]
            for cell in cells:
                largest = tirx.max(largest, scores[cell])
            largest = across_lanes(tirx.max, largest, 4)
            fade = exp2((maxima[half] - largest) * self._unit)
            maxima[half] = largest
            for cell in cells:
                scores[cell] = exp2((scores[cell] - largest) * self._unit)
            totals[half] = sum((scores[cell] for cell in cells), totals[half] * fade)
            with unrolled(self.head.channels // 8) as tile, unrolled(2) as i:
                sums[4 * tile + 2 * half + i] *= fade

    def _mix(self, thread: Thread, weights: Registers, values: Any, sums: Registers) -> None:
        head, pitch, lane = self.head, _pitch(self.head.value_words), thread.lane
        for key in range(0, self.blocking.keys, 8 * head.per_word):
            if head.arithmetic in HALVES:
                dtype = HALVES[head.arithmetic]
                left = [pair(dtype, *weights.run(key // 2 + at, 2)) for at in (0, 2, 4, 6)]
                rights = []
                for at in range(0, head.value_words, 2 * CHUNK):
                    start = (key + lane % 16) * pitch + at + lane // 16 * CHUNK
                    words = load_matrices(values, start, transposed=True)
                    rights += [words[:2], words[2:]]
            else:
                # Words t and t + 4 stand for keys 2t and 2t + 1, whose weights this thread holds.
                left = [as_word(weights[key // 2 + at]) for at in (0, 2, 1, 3)]
                start = let((key + lane % 4 * 2) * pitch + lane // 4)
                rights = [
                    [values[start + at], values[start + pitch + at]]
                    for at in range(0, head.channels, 8)
                ]
            fragment = Fragment.of(head.arithmetic, left)
            for tile, right in enumerate(rights[: head.channels // 8]):
                accumulate(
                    head.arithmetic, sums, tile, fragment, Fragment.of(head.arithmetic, right)
                )


def attention(
    kernel: Attention, shape: Sequence[int], mask_rows: Sequence[int], dtypes: Sequence[str]
) -> Launch:
    """`shape` is (batch, heads, queries, keys), and `mask_rows` the mask's (heads, queries).

    `dtypes` are those of any mask and of the result.
    """
    (batch, heads, queries, keys), head = shape, kernel.head
    query_blocks = ceil_div(queries, 16 * kernel.blocking.warps)
    sizes = dict(heads=heads, queries=queries, keys=keys, query_blocks=query_blocks)
    sizes |= dict(mask_head=mask_rows[1] * (mask_rows[0] > 1), mask_query=int(mask_rows[1] > 1))
    tensors = dict.fromkeys("qkv", OPERAND_DTYPE[head.arithmetic])
    tensors |= zip(("mask", "out")[not kernel.masked :], dtypes, strict=True)
    blocks = batch * heads * head.splits * query_blocks
    flops = 2 * math.prod(shape) * (head.key_size + head.value_size)
    return Launch(kernel, tensors, (batch, queries, heads * head.value_size), sizes, blocks, flops)
