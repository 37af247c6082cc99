"""Flash attention of many tokens over the KV cache, whose fp32 rows need no packing.

A group of query heads reads one head of keys. A panel of queries may hold tokens of several
sequences, so it meets each one's keys in turn, with the other lanes masked.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from ...tir.builder import Expr, index, let, loop, when
from ..isa import InstructionSet
from .attention import Attention, attention_scratch
from .cache_append import CACHE, place_of
from .launch import Launch
from .pack_keys import Layout
from .thread import Pointer, Register, Worker, chunks, divide, least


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
                    with loop(0, slots, self.key_block) as at:
                        count = let(least(self.key_block, slots - at))
                        self._mask_scores(worker, seen, at, count)
                        self._score(worker, queries, keys + at * self.key_size, count)
                        weighed = self._weigh(worker, queries, count)
                        self._add_values(worker, queries, values + at * self.value_size, *weighed)
            self._finish(worker, queries, index(0), head, first)

    def _note_limits(self, worker: Worker, first: Expr, sequence: Expr) -> Expr:
        """Note each lane's last slot, or -1 in another sequence. Return how many slots any sees."""
        slots = Register(index(0))
        with loop(worker.isa.panel) as lane:
            _, own, slot = place_of(worker, least(first + lane, worker.sizes.queries - 1))
            limit = let(tirx.Select(own == sequence, slot, index(-1)))
            (worker.scratch["limits"] + lane).store(tirx.Cast("float32", limit))
            slots.value = tirx.max(slots.value, limit + 1)
        return let(slots.value)

    def _mask_scores(self, worker: Worker, seen: Pointer, first: Expr, count: Expr) -> None:
        isa = worker.isa
        with loop(chunks(count, isa.tile_rows) * isa.tile_rows) as key:
            slot, mask = worker.splat(tirx.Cast("float32", first + key)), seen + first + key
            for lane in range(0, isa.panel, isa.lanes):
                within = slot <= (worker.scratch["limits"] + lane).load()
                value = tirx.Select(within, mask.splat(), worker.splat(-math.inf))
                (worker.scratch["scores"] + key * isa.panel + lane).store(value)


def prefill_attention(
    isa: InstructionSet, kernel: PrefillAttention, tokens: int, heads: int, key_heads: int
) -> Launch:
    sizes = dict(queries=tokens, heads=heads, group=heads // key_heads, key_words=kernel.key_size)
    scratch = attention_scratch(isa, kernel, isa.panel) | {"limits": isa.panel}
    return Launch(kernel, (*CACHE, "q"), (1, tokens, heads * kernel.value_size), sizes, scratch)
