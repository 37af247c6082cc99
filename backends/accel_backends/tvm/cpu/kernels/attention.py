"""Flash attention: softmax(scale Q Kᵀ + mask) V, a block of keys at a time.

Both products are transposed, so that queries lie along the vector lanes. The softmax then needs
no sums across lanes, and any head size fills the registers:

    scores[key][query] = K Qᵀ        out[channel][query] += Vᵀ weights[key][query]

A block's weights are taken against its own largest score, so that they use int16's range, and are
brought to the running maximum as they are added. Q, K, V and the result are (batch, token,
head * channel). `pack_keys` runs first. Only the scores are ever computed in int8.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, loop, when
from ...tir.formula import LOG2_E
from ..formats import LEAST_SCALE, NORM, NOTES, Arithmetic, panel_rows
from ..isa import InstructionSet
from .arithmetics import product_in
from .attention_judge import JUDGED_ROWS, AttentionJudge, Rounding
from .claims import claimed
from .functions import at_least, exp2
from .launch import TALLY, Launch
from .pack_keys import Layout, PackKeys
from .product import Product
from .thread import Pointer, Register, Worker, chunks, divide, least, let, single, transposed

KEY_BLOCK = 192
# Queries that share each block of keys while it is in the cache.
QUERY_BLOCK = 64
LOWEST = float(np.finfo(np.float32).min)


def _top_weight(key_block: int) -> float:
    """The largest weight at which a block's weights and a column of V cannot overflow int32."""
    return 0.99 * 2**31 / NORM / math.sqrt(key_block)


@dataclass(frozen=True)
class _Queries:
    """The state of one panel of queries, each part of it as [row][query]."""

    packed: Pointer
    sums: Pointer
    step: Pointer
    maximum: Pointer
    total: Pointer
    rounding: Pointer


@dataclass(frozen=True)
class Attention:
    arithmetic: Arithmetic
    key_size: int
    value_size: int
    scale: float
    masked: bool
    key_block: int = KEY_BLOCK

    def emit(self, worker: Worker) -> None:
        n, width = worker.sizes, worker.isa.panel
        query_blocks, product = (
            chunks(n.queries, n.query_block),
            product_in(worker, self.arithmetic),
        )
        layout = self.layout(worker.isa)
        judge = AttentionJudge(worker, layout, product.noise) if product.scaled else None

        def locate(task: Expr) -> tuple[Expr, Expr, Expr, Expr]:
            rest, turn = divide(task, n.heads_in_turn)
            group, query_block = divide(rest, query_blocks)
            sequence = let(group * n.heads_in_turn + turn)
            return sequence, *divide(sequence, n.heads), let(query_block * n.query_block)

        with claimed(worker, n.batch * n.heads * query_blocks) as run, loop(*run) as task:
            sequence, batch, head, first = locate(task)
            _, next_batch, next_head, next_first = locate(task + 1)
            count = let(least(n.query_block, n.queries - first))
            with loop(0, count, width) as at:
                self._start(worker, self._queries(worker, at), batch, head, first + at)
            with loop(n.blocks) as block, loop(0, count, width) as at:
                queries = self._queries(worker, at)
                packed = worker.tensors["packed"].row(sequence, block)
                keys = let(least(self.key_block, n.keys - block * self.key_block))
                if self.masked:
                    self._load_mask(worker, batch, head, first + at, block * self.key_block, keys)

                def prefetch(key: Expr, rows: int) -> None:
                    """A head's rows lie too far apart for the processor to fetch them by itself."""
                    with (
                        when(tirx.all(block == 0, key < width)),
                        loop(at + key, at + key + rows) as row,
                    ):
                        q = worker.tensors["q"].row(next_batch, next_first + row)
                        (q + next_head * self.key_size).prefetch_run(self.key_size)
                        out = worker.tensors["out"].row(batch, first + row)
                        (out + head * self.value_size).prefetch_run(self.value_size)

                self._score(worker, queries, packed, keys, prefetch)
                self._add_values(worker, queries, packed, *self._weigh(worker, queries, keys))
            with loop(0, count, width) as at:
                self._finish(worker, self._queries(worker, at), batch, head, first + at)
            if judge:
                judge.note_steps(sequence)
                self._judge(worker, judge, count)
        if judge:
            judge.tally.close()

    def layout(self, isa: InstructionSet) -> Layout:
        return Layout(isa, self.arithmetic, self.key_size, self.value_size, self.key_block)

    def state_rows(self, isa: InstructionSet) -> list[int]:
        packed = panel_rows(self.arithmetic, self.layout(isa).used_key_words)
        return [packed, self.value_size, 1, 1, 1, len(fields(Rounding))]

    def _value_product(self, worker: Worker) -> Product:
        return product_in(worker, self.layout(worker.isa).value_arithmetic)

    def _queries(self, worker: Worker, first: Expr) -> _Queries:
        *starts, rows = np.cumsum([0, *self.state_rows(worker.isa)]).tolist()
        state = (worker.scratch["state"] + first * rows).fixed()
        return _Queries(*(state + start * worker.isa.panel for start in starts))

    def _start(
        self, worker: Worker, queries: _Queries, batch: Expr, head: Expr, first: Expr
    ) -> None:
        """Transpose and pack a panel of Q, and clear its sums."""
        isa, product = worker.isa, product_in(worker, self.arithmetic)
        words, staged = self.layout(isa).used_key_words, worker.scratch["transposed"]
        with loop(0, isa.panel, isa.lanes) as lane:
            sources = _query_rows(worker, "q", batch, first + lane)
            with worker.columns(0, self.key_size, self.key_size % isa.lanes != 0) as (at, mask):
                square = [(row + head * self.key_size + at).load(mask) for row in sources]
                for i, vector in enumerate(transposed(square)):
                    (staged + (at + i) * isa.lanes).store(vector * self.scale)
            packed = queries.packed + lane
            product.pack_panel(lambda row: (staged + row * isa.lanes).load(), words, packed)
            product.note_columns(packed, words, isa.panel, packed + words * isa.panel)
            # A step of 0 would turn a score of -inf into NaN.
            step = at_least(worker, LEAST_SCALE, (packed + words * isa.panel).load())
            (queries.step + lane).store(step)
            (queries.maximum + lane).store(worker.splat(LOWEST))
            (queries.total + lane).store(worker.splat(0.0))
            Rounding.at(queries.rounding + lane, isa.panel).clear(worker)
        with loop(0, self.value_size * isa.panel, isa.lanes) as at:
            (queries.sums + at).store(worker.splat(0.0))

    def _load_mask(
        self, worker: Worker, batch: Expr, head: Expr, first: Expr, first_key: Expr, keys: Expr
    ) -> None:
        """Into the "scores" scratch. The keys that only fill a tile are masked too."""
        n, isa, height = worker.sizes, worker.isa, worker.isa.rows_for(self.arithmetic)
        with loop(0, isa.panel, isa.lanes) as lane:
            queries = (least(first + lane + i, n.queries - 1) for i in range(isa.lanes))
            rows = (head * n.mask_head_rows + query * n.mask_query_rows for query in queries)
            sources = [worker.tensors["mask"].row(batch, row) + first_key for row in rows]
            with loop(0, chunks(keys, height) * height, isa.lanes) as key:
                real, hidden = worker.first_lanes(keys - key), worker.splat(-math.inf)
                square = [tirx.Select(real, (row + key).load(real), hidden) for row in sources]
                for i, vector in enumerate(transposed(square)):
                    (worker.scratch["scores"] + (key + i) * isa.panel + lane).store(vector)

    def _score(
        self,
        worker: Worker,
        queries: _Queries,
        packed: Pointer,
        keys: Expr,
        before_tile: Callable[[Expr, int], None] = lambda key, rows: None,
    ) -> None:
        """Fill the "scores" scratch, and "maxima" with each query's largest.

        Unless a mask must be added to them, they are in units of the query's step.
        """
        isa, product = worker.isa, product_in(worker, self.arithmetic)
        layout, height = self.layout(isa), isa.rows_for(self.arithmetic)
        multiply = product.multiplier(queries.packed, worker.sizes.key_words)
        maxima = [Register(worker.splat(LOWEST)) for _ in range(isa.tile_vectors)]
        with loop(0, keys, height) as first:
            before_tile(first, height)
            start = (packed + first * layout.key_stride).fixed()
            rows = [start + i * layout.key_stride for i in range(height)]
            notes = [row + layout.key_words for row in rows]
            scores = (worker.scratch["scores"] + first * isa.panel).fixed()
            for i, sums in enumerate(multiply(rows, notes)):
                key_step = let(notes[i].splat()) if product.scaled else None
                for j, (score, maximum) in enumerate(zip(sums, maxima, strict=True)):
                    target = scores + (i * isa.panel + j * isa.lanes)
                    if product.scaled:
                        score *= key_step
                    if product.scaled and self.masked:
                        score *= (queries.step + j * isa.lanes).load()
                    score = let(score + target.load() if self.masked else score)
                    target.store(score)
                    maximum.value = tirx.max(maximum.value, score)
        for j, maximum in enumerate(maxima):
            (worker.scratch["maxima"] + j * isa.lanes).store(maximum.value)

    def _weigh(self, worker: Worker, queries: _Queries, keys: Expr) -> tuple[Pointer, Expr]:
        """Turn the scores into a panel of packed weights. Return it, and its count of words.

        It replaces the last scores, which are read first, while they are still in the cache.
        """
        isa, product, scores = worker.isa, self._value_product(worker), worker.scratch["scores"]
        words = chunks(keys, product.per_word)
        weights = (scores + words * ((product.per_word - 1) * isa.panel)).fixed()
        with loop(keys * isa.panel, words * product.per_word * isa.panel, isa.lanes) as at:
            (scores + at).store(worker.splat(-math.inf))
        # Whole rows are quicker, where there are registers for them.
        width = isa.panel if isa.registers > 16 else isa.lanes
        with loop(0, isa.panel, width) as first:
            lanes = [first + lane for lane in range(0, width, isa.lanes)]
            softmaxes = [_Softmax(self, product, queries, lane) for lane in lanes]
            with loop(words) as done:
                word = words - 1 - done
                for lane, softmax in zip(lanes, softmaxes, strict=True):
                    packed = softmax.word(scores + word * (product.per_word * isa.panel) + lane)
                    (weights + word * isa.panel + lane).store(packed)
            for softmax in softmaxes:
                softmax.close()
        with loop(0, isa.panel, isa.lanes) as lane:
            notes, largest = weights + words * isa.panel + lane, 1.001 * _top_weight(self.key_block)
            product.note_columns(weights + lane, words, isa.panel, notes, math.ceil(largest))
        return weights, words

    def _add_values(
        self, worker: Worker, queries: _Queries, packed: Pointer, weights: Pointer, words: Expr
    ) -> None:
        isa, product, scratch = worker.isa, self._value_product(worker), worker.scratch
        layout = self.layout(isa)
        multiply = product.multiplier(weights, words, layout.value_stride)

        def add(first: Expr, height: int) -> None:
            rows = [packed + first + (layout.values + i) for i in range(height)]
            notes = [packed + first + (layout.value_scales + i) for i in range(height)]
            for i, sums in enumerate(multiply(rows, notes)):
                step = let(notes[i].splat()) if product.scaled else None
                for lane, value in zip(range(0, isa.panel, isa.lanes), sums, strict=True):
                    if product.scaled:
                        value *= step
                    target = queries.sums + first * isa.panel + (i * isa.panel + lane)
                    kept = target.load() * (scratch["old"] + lane).load()
                    target.store(value * (scratch["new"] + lane).load() + kept)

        tile_rows = isa.rows_for(product.arithmetic)
        whole = self.value_size - self.value_size % tile_rows
        with loop(0, whole, tile_rows) as first:
            add(first, tile_rows)
        if whole < self.value_size:
            add(whole, self.value_size - whole)

    def _judge(self, worker: Worker, judge: AttentionJudge, count: Expr) -> None:
        isa = worker.isa
        with loop(0, count, isa.panel) as at:
            queries = self._queries(worker, at)
            with loop(0, least(isa.panel, count - at), isa.lanes) as lane:
                judge.judge(
                    Rounding.at(queries.rounding + lane, isa.panel),
                    let((queries.step + lane).load()),
                    let((queries.total + lane).load()),
                    queries.sums + lane,
                    least(isa.lanes, count - at - lane),
                )

    def _finish(
        self, worker: Worker, queries: _Queries, batch: Expr, head: Expr, first: Expr
    ) -> None:
        isa, ragged = worker.isa, self.value_size % worker.isa.lanes != 0
        with loop(0, least(isa.panel, worker.sizes.queries - first), isa.lanes) as lane:
            # As in PyTorch, a query with every key masked gives zeros.
            total = let((queries.total + lane).load())
            factor = let(tirx.Select(total == worker.splat(0.0), total, worker.splat(1.0) / total))
            targets = _query_rows(worker, "out", batch, first + lane)
            with worker.columns(0, self.value_size, ragged) as (at, mask):
                sums = queries.sums + at * isa.panel + lane
                square = [(sums + i * isa.panel).load() * factor for i in range(isa.lanes)]
                for row, vector in zip(targets, transposed(square), strict=True):
                    (row + head * self.value_size + at).store(vector, mask)


class _Softmax:
    """One vector of queries' weights for one block of keys."""

    def __init__(self, kernel: Attention, product: Product, queries: _Queries, lane: Expr) -> None:
        worker = self._worker = product.worker
        self._product, self._queries, self._lane = product, queries, lane
        degree, top = (3, _top_weight(kernel.key_block)) if product.scaled else (5, 1.0)
        self._weight = functools.partial(
            exp2, worker, degree=degree, factor=top, subnormal=product.scaled
        )
        unit = worker.splat(1.0) if kernel.masked else (queries.step + lane).load()
        self._scale = let(unit * LOG2_E)
        self._maximum = let((worker.scratch["maxima"] + lane).load())
        self._total, self._rounded = Register(worker.splat(0.0)), Register(worker.splat(0, "int32"))

    def word(self, scores: Pointer) -> Expr:
        """The packed weights of the keys whose scores start here."""
        product = self._product
        rows = ((scores + i * self._worker.isa.panel).load() for i in range(product.per_word))
        weights = [self._weight((row - self._maximum) * self._scale) for row in rows]
        self._total.value += sum(weights[1:], weights[0])
        packed = let(product.word(weights))
        if product.scaled:
            self._rounded.value = product.add_halves(self._rounded.value, packed)
        return packed

    def close(self) -> None:
        """Leave the factors that bring the "old" sums and the "new" to the running maximum."""
        worker, queries, lane, total = self._worker, self._queries, self._lane, self._total.value
        earlier = let((queries.maximum + lane).load())
        running = let(tirx.max(earlier, self._maximum))
        old, new = (exp2(worker, (x - running) * self._scale) for x in (earlier, self._maximum))
        (queries.maximum + lane).store(running)
        (queries.total + lane).store((queries.total + lane).load() * old + total * new)
        (worker.scratch["old"] + lane).store(old)
        (worker.scratch["new"] + lane).store(new)
        if self._product.scaled:
            rounding = Rounding.at(queries.rounding + lane, worker.isa.panel)
            peak = self._weight(worker.splat(0.0))
            rounding.add_block(total, single(self._rounded.value), peak, old, new)


def _query_rows(worker: Worker, name: str, batch: Expr, first: Expr) -> list[Pointer]:
    """Those of one vector of queries. The last query is repeated to fill its panel."""
    last = worker.sizes.queries - 1
    return [
        worker.tensors[name].row(batch, least(first + i, last)) for i in range(worker.isa.lanes)
    ]


def attention_scratch(isa: InstructionSet, kernel: Attention, query_block: int) -> dict[str, int]:
    return dict(
        state=query_block * sum(kernel.state_rows(isa)),
        transposed=round_up(kernel.key_size, isa.lanes) * isa.lanes,
        scores=(round_up(kernel.layout(isa).key_rows, isa.lanes) + len(NOTES)) * isa.panel,
        maxima=isa.panel,
        old=isa.panel,
        new=isa.panel,
        steps=round_up(kernel.value_size, isa.lanes) + isa.lanes,
        judged=JUDGED_ROWS * isa.lanes,
    )


def attention(
    isa: InstructionSet,
    kernel: Attention,
    shape: tuple[int, int, int, int],
    mask_rows: tuple[int, int] = (1, 1),
    query_block: int = QUERY_BLOCK,
    margin: int = 0,
) -> tuple[Launch, Launch]:
    """`shape` is (batch, heads, queries, keys). `mask_rows` is the mask's heads and queries."""
    batch, heads, queries, keys = shape
    layout, blocks = kernel.layout(isa), ceil_div(keys, kernel.key_block)
    sizes = dict(batch=batch, heads=heads, queries=queries, keys=keys, blocks=blocks)
    # As a constant, LLVM would unroll a short product and spill its sums.
    sizes["key_words"] = layout.used_key_words
    if isa.pairs(layout.value_arithmetic):
        sizes["paired_rows"] = isa.paired_rows
    padded = round_up(kernel.key_size, isa.lanes)
    pack = Launch(
        PackKeys(kernel.arithmetic, kernel.key_size, kernel.value_size, kernel.key_block),
        ("k", "v"),
        (batch * heads, blocks, layout.size),
        sizes,
        dict(rows=isa.rows_for(kernel.arithmetic) * padded, centre=padded),
        batched=("batch",),
    )
    mask_heads, mask_queries = mask_rows
    inputs = ("packed", "q", "mask") if kernel.masked else ("packed", "q")
    attend = Launch(
        kernel,
        inputs if kernel.arithmetic == "fp32" else (TALLY, *inputs),
        (batch, queries, heads * kernel.value_size),
        sizes
        | dict(
            query_block=query_block,
            # With few keys the queries take the time, so they are read in their order in memory.
            heads_in_turn=heads if blocks == 1 else 1,
            margin=margin,
            mask_head_rows=mask_queries * (mask_heads > 1),
            mask_query_rows=int(mask_queries > 1),
        ),
        attention_scratch(isa, kernel, query_block),
        flops=2 * batch * heads * queries * keys * (kernel.key_size + kernel.value_size),
        batched=("batch",),
        claims=True,
    )
    return pack, attend
