"""Flash attention of many tokens over the KV cache, whose fp32 rows need no packing.

A group of query heads reads one head of keys. A panel of queries may hold tokens of several
sequences, so it meets each one's keys in turn, with the other lanes masked.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...tir.builder import Expr, index, loop, when
from ..conventions import CACHE
from ..isa import InstructionSet
from .attention import LOWEST, Attention, attention_scratch
from .cache_append import ENDLESS, capped, place_of, window_start
from .launch import Launch
from .pack_keys import Layout
from .thread import Pointer, Register, Worker, chunks, divide, least, let


class _CacheLayout(Layout):
    @property
    def key_stride(self) -> int:
        return self.key_size

    @property
    def value_stride(self) -> int:
        return self.value_size

    @property
    def values(self) -> int:
        return 0


@dataclass(frozen=True)
class PrefillAttention(Attention):
    cap: float = 0.0

    def layout(self, isa: InstructionSet) -> Layout:
        return _CacheLayout(isa, self.arithmetic, self.key_size, self.value_size, self.key_block)

    def emit(self, worker: Worker) -> None:
        n, width = worker.sizes, worker.isa.panel
        panels = chunks(n.queries, width)
        with loop(*worker.share(n.heads * panels)) as task:
            head, panel = divide(task, panels)
            first, queries = let(panel * width), self._queries(worker, index(0))
            stop = let(least(first + width, n.queries))
            self._start(worker, queries, index(0), head, first)
            with loop(first, stop) as token:
                family, sequence, _ = place_of(worker, token)
                earlier = place_of(worker, tirx.max(token - 1, first))[1]
                with when(tirx.all(sequence >= 0, tirx.any(token == first, sequence != earlier))):
                    slots = self._note_limits(worker, first, sequence)
                    keys, values = (
                        worker.tensors[name].row(family, divide(head, n.group)[0])
                        for name in ("keys", "values")
                    )
                    seen = worker.tensors["mask"].row(0, sequence)
                    with loop(window_start(worker, token), slots, self.key_block) as at:
                        count = let(least(self.key_block, slots - at))
                        self._score_block(worker, queries, keys, seen, at, count)
                        weighed = self._weigh(worker, queries, count)
                        self._add_values(worker, queries, values + at * self.value_size, *weighed)
            self._finish(worker, queries, index(0), head, first)

    def _note_limits(self, worker: Worker, first: Expr, sequence: Expr) -> Expr:
        """Note each lane's first place, and its last slot or -1 in another sequence.

        Return how many slots any lane sees.
        """
        slots = Register(index(0))
        with loop(worker.isa.panel) as lane:
            token = let(least(first + lane, worker.sizes.queries - 1))
            _, own, slot = place_of(worker, token)
            earliest = tirx.Cast("float32", window_start(worker, token))
            (worker.scratch["earliest"] + lane).store(earliest)
            limit = let(tirx.Select(own == sequence, slot, index(-1)))
            (worker.scratch["limits"] + lane).store(tirx.Cast("float32", limit))
            slots.value = tirx.max(slots.value, limit + 1)
        return let(slots.value)

    def _score_block(
        self, worker: Worker, queries: Any, keys: Pointer, seen: Pointer, first: Expr, count: Expr
    ) -> None:
        """`_score` adds to what is in the scratch. A cap must come between it and the mask."""
        zero, block = worker.splat(0.0), keys + first * self.key_size
        if not self.cap:
            self._mask(worker, seen, first, count, lambda _: zero)
            return self._score(worker, queries, block, count)
        isa, maxima = worker.isa, worker.scratch["maxima"]
        with loop(0, chunks(count, isa.tile_rows) * isa.tile_rows * isa.panel, isa.lanes) as at:
            (worker.scratch["scores"] + at).store(zero)
        self._score(worker, queries, block, count)
        self._mask(worker, seen, first, count, lambda at: capped(worker, at.load(), self.cap))
        with loop(0, isa.panel, isa.lanes) as lane:
            largest = Register(worker.splat(LOWEST))
            with loop(count) as key:
                score = (worker.scratch["scores"] + key * isa.panel + lane).load()
                largest.value = tirx.max(largest.value, score)
            (maxima + lane).store(largest.value)

    def _mask(
        self,
        worker: Worker,
        seen: Pointer,
        first: Expr,
        count: Expr,
        if_seen: Callable[[Pointer], Expr],
    ) -> None:
        isa, hidden = worker.isa, worker.splat(-math.inf)
        with loop(chunks(count, isa.tile_rows) * isa.tile_rows) as key:
            slot = worker.splat(tirx.Cast("float32", first + key))
            place = let((seen + first + key).splat())
            for lane in range(0, isa.panel, isa.lanes):
                score = worker.scratch["scores"] + key * isa.panel + lane
                is_recent = place >= (worker.scratch["earliest"] + lane).load()
                is_past = slot <= (worker.scratch["limits"] + lane).load()
                recent = tirx.Select(is_recent, if_seen(score), hidden)
                score.store(tirx.Select(is_past, recent, hidden))


def prefill_attention(
    isa: InstructionSet,
    kernel: PrefillAttention,
    tokens: int,
    heads: int,
    key_heads: int,
    window: int,
) -> Launch:
    sizes = dict(queries=tokens, heads=heads, group=heads // key_heads, key_words=kernel.key_size)
    sizes["window"] = window or ENDLESS
    scratch = attention_scratch(isa, kernel, isa.panel) | dict(limits=isa.panel, earliest=isa.panel)
    return Launch(kernel, (*CACHE, "q"), (1, tokens, heads * kernel.value_size), sizes, scratch)
