"""Attention of one token of each sequence over the KV cache, limited by memory bandwidth.

A head's channels lie along the vector lanes. Each task takes one part of one key head's slots, and
reads it from memory once for all the query heads of its group. It leaves each of them a running
softmax, as [sums of values][largest score][total weight], and a second kernel joins the parts.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, index, loop, when
from ...tir.formula import LOG2_E
from ..conventions import CACHE
from ..isa import InstructionSet
from .attention import LOWEST
from .cache_append import ENDLESS, capped, place_of, window_start
from .functions import exp2
from .launch import Launch
from .thread import (
    CACHE_LINE_WORDS,
    Pointer,
    Register,
    Worker,
    across_lanes,
    divide,
    lane_sum,
    lane_sums,
    least,
    let,
)

# Slots whose keys and values stay in the first-level cache while a group's heads read them.
BLOCK = 24
# Work for this many threads. It is fixed, so that no result depends on their count.
TASKS = 32
SUMS_IN_REGISTERS = 8


def _state_size(isa: InstructionSet, value_size: int) -> int:
    return round_up(value_size, isa.lanes) + 2 * isa.lanes


def _parts(worker: Worker, state: Pointer, value_size: int) -> tuple[Pointer, Pointer, Pointer]:
    maximum = state + round_up(value_size, worker.isa.lanes)
    return state, maximum, maximum + worker.isa.lanes


@dataclass(frozen=True)
class DecodeAttention:
    key_size: int
    value_size: int
    scale: float
    group: int
    cap: float = 0.0
    biased: bool = False

    def emit(self, worker: Worker) -> None:
        n, tensors, size = worker.sizes, worker.tensors, _state_size(worker.isa, self.value_size)
        # Tokens come last, so that beams find their shared prompt in the cache.
        with loop(*worker.share(n.key_heads * n.parts * n.tokens)) as task:
            rest, token = divide(task, n.tokens)
            key_head, part = divide(rest, n.parts)
            heads = let(key_head * self.group), let((key_head + 1) * self.group)
            family, sequence, slot = place_of(worker, token)
            with loop(*heads) as head:
                self._clear(worker, tensors["out"].row(token, head) + part * size)
            earliest = window_start(worker, token)
            start, stop = (
                let(earliest + divide((slot + 1 - earliest) * (part + i), n.parts)[0])
                for i in (0, 1)
            )
            keys, values = (tensors[name].row(family, key_head) for name in ("keys", "values"))
            with loop(start, stop, BLOCK) as first:
                seen = tensors["mask"].row(0, sequence)
                last = let(least(first + BLOCK, stop))
                count = self._list_slots(worker, seen, earliest, first, last)
                with when(count > 0), loop(*heads) as head:
                    query = (tensors["q"].row(0, token) + head * self.key_size).fixed()
                    state = (tensors["out"].row(token, head) + part * size).fixed()
                    # Each head fetches its share of the next block, so memory is never idle.
                    ahead = let(last + divide((head - heads[0]) * BLOCK, self.group)[0])
                    self._score(worker, query, keys, count, ahead)
                    if self.biased:
                        self._add_bias(worker, tensors["bias"].row(0, head), seen, count)
                    kept = self._weigh(worker, state, count)
                    self._add_values(worker, state, values, count, ahead, kept)

    def _clear(self, worker: Worker, state: Pointer) -> None:
        with loop(0, _state_size(worker.isa, self.value_size), worker.isa.lanes) as at:
            (state + at).store(worker.splat(0.0))
        _parts(worker, state, self.value_size)[1].store(worker.splat(LOWEST))

    def _list_slots(
        self, worker: Worker, seen: Pointer, earliest: Expr, start: Expr, stop: Expr
    ) -> Expr:
        """List the slots that the sequence sees, and return their number."""
        slots, count = worker.scratch["slots"], Register(index(0))
        lowest = let(tirx.Cast("float32", earliest))
        with loop(start, stop) as slot:
            (slots + count.value).store(tirx.reinterpret("float32", tirx.Cast("int32", slot)))
            count.value += tirx.Cast("int64", (seen + slot).scalar() >= lowest)
        (slots + count.value).store(worker.splat(slots.scalar()))  # Fills the last vector.
        return let(count.value)

    def _slot(self, worker: Worker, number: Expr) -> Expr:
        return let(
            tirx.Cast(
                "int64", tirx.reinterpret("int32", (worker.scratch["slots"] + number).scalar())
            )
        )

    def _score(
        self, worker: Worker, query: Pointer, keys: Pointer, count: Expr, ahead: Expr
    ) -> None:
        lanes, scores = worker.isa.lanes, worker.scratch["scores"]
        with loop(0, count, lanes) as first:
            slots = [self._slot(worker, first + i) for i in range(lanes)]
            sums = [worker.splat(0.0)] * lanes
            for at in range(0, self.key_size, lanes):
                mask = worker.first_lanes(self.key_size - at)
                part = let((query + at).load(mask))
                for i, slot in enumerate(slots):
                    sums[i] = let((keys + slot * self.key_size + at).load(mask) * part + sums[i])
            self._prefetch(keys + ahead * self.key_size, self.key_size, first, lanes)
            scaled = lane_sums(sums) * (self.scale * LOG2_E)
            (scores + first).store(capped(worker, scaled, self.cap * LOG2_E))
        (scores + count).store(worker.splat(-math.inf))

    def _add_bias(self, worker: Worker, bias: Pointer, seen: Pointer, count: Expr) -> None:
        with loop(count) as number:
            place = let(tirx.Cast("int64", (seen + self._slot(worker, number)).scalar()))
            score = worker.scratch["scores"] + number
            score.store((bias + place).scalar() * LOG2_E + score.scalar())

    def _weigh(self, worker: Worker, state: Pointer, count: Expr) -> Expr:
        """Turn the scores into weights, and return the factor for the earlier sums."""
        lanes, scores = worker.isa.lanes, worker.scratch["scores"]
        _, maximum, total = _parts(worker, state, self.value_size)
        earlier = let(maximum.load())
        largest = Register(earlier)
        with loop(0, count, lanes) as at:
            largest.value = tirx.max(largest.value, (scores + at).load())
        running = let(worker.splat(across_lanes(tirx.max, largest.value)))
        kept = exp2(worker, earlier - running)
        weights = Register(total.load() * kept)
        with loop(0, count, lanes) as at:
            weight = exp2(worker, (scores + at).load() - running)
            (scores + at).store(weight)
            weights.value += weight
        maximum.store(running)
        total.store(weights.value)
        return kept

    def _add_values(
        self, worker: Worker, state: Pointer, values: Pointer, count: Expr, ahead: Expr, kept: Expr
    ) -> None:
        columns = range(0, self.value_size, worker.isa.lanes)
        for start in range(0, len(columns), SUMS_IN_REGISTERS):
            sums = {
                at: Register((state + at).load() * kept)
                for at in columns[start : start + SUMS_IN_REGISTERS]
            }
            with loop(count) as number:
                slot = self._slot(worker, number)
                weight = let((worker.scratch["scores"] + number).splat())
                if start == 0:
                    self._prefetch(values + ahead * self.value_size, self.value_size, number, 1)
                for at, total in sums.items():
                    mask = worker.first_lanes(self.value_size - at)
                    value = (values + slot * self.value_size + at).load(mask)
                    total.value = value * weight + total.value
            for at, total in sums.items():
                (state + at).store(total.value)

    def _prefetch(self, start: Pointer, size: int, number: Expr, slots: int) -> None:
        """Prefetch this head's part of `slots` slots of the next block, from `number` on."""
        pace = ceil_div(size, self.group)
        for at in range(0, slots * pace, CACHE_LINE_WORDS):
            (start + number * pace + at).prefetch()


@dataclass(frozen=True)
class JoinParts:
    value_size: int

    def emit(self, worker: Worker) -> None:
        n, size = worker.sizes, _state_size(worker.isa, self.value_size)
        with loop(*worker.share(n.tokens * n.heads)) as task:
            token, head = divide(task, n.heads)
            states, factors = worker.tensors["states"].row(token, head), worker.scratch["factors"]
            _, maxima, totals = _parts(worker, states, self.value_size)
            largest, total = Register(worker.splat(LOWEST)), Register(worker.splat(0.0))
            with loop(n.parts) as part:
                largest.value = tirx.max(largest.value, (maxima + part * size).load())
            with loop(n.parts) as part:
                factor = exp2(worker, (maxima + part * size).load() - largest.value)
                (factors + part).store(factor)
                total.value = (totals + part * size).load() * factor + total.value
            weight = lane_sum(total.value)
            # As in PyTorch, a query with every key masked gives zeros.
            inverse = let(worker.splat(tirx.Select(weight == 0.0, weight, 1.0 / weight)))
            out = worker.tensors["out"].row(token, head)
            ragged = self.value_size % worker.isa.lanes != 0
            with worker.columns(0, self.value_size, ragged) as (at, mask):
                value = Register(worker.splat(0.0))
                with loop(n.parts) as part:
                    value.value += (states + part * size + at).load() * (factors + part).splat()
                (out + at).store(value.value * inverse, mask)


def decode_attention(
    isa: InstructionSet, kernel: DecodeAttention, tokens: int, key_heads: int, window: int = 0
) -> tuple[Launch, Launch]:
    heads = key_heads * kernel.group
    parts = round_up(ceil_div(TASKS, key_heads * tokens), 2)
    sizes = dict(tokens=tokens, heads=heads, key_heads=key_heads, parts=parts)
    states = tokens, heads, parts * _state_size(isa, kernel.value_size)
    scratch = dict(slots=BLOCK + isa.lanes, scores=BLOCK + isa.lanes)
    inputs = (*CACHE, "q", *(("bias",) if kernel.biased else ()))
    return (
        Launch(kernel, inputs, states, sizes | dict(window=window or ENDLESS), scratch),
        Launch(
            JoinParts(kernel.value_size),
            ("states",),
            (tokens, heads, kernel.value_size),
            sizes,
            dict(factors=parts + isa.lanes),
        ),
    )
