"""Keeps a kernel's tally, as `bound` describes it.

The first number counts faint results, less the share that is allowed. It is infinite if most of
one span of results is faint, and NaN if a value may not be finite. The second holds the sum of
the squared noise against that of the squared results, which finds what is too rare to count.
The third does that for the results that an activation passes, which may be only the faint ones.
An int8 step also sums noise and results on their own, after any bias, scale and residual.

A span is a row's part of one panel, so the count does not depend on how threads share the work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ...runtime.cancellation import DROWNED_EIGHTHS, ONE_IN, QUANTILE
from ...tir.builder import Expr, index, loop, when
from ..bound import EXCESS, FAINT, NOISE, PASSED_EXCESS, SIZE
from ..formats import NORM
from .formula import Formula
from .launch import TALLY
from .product import Product
from .thread import Pointer, Register, Worker, double, lane_count, lane_sum, least, let, single

# A span needs this many extra faint results to count as drowned, or short ones would by chance.
_BEYOND_CHANCE = 3
# A norm's row or group counts as a span of this many results.
_NORM_SPAN = 64
# A product whose bound is larger could overflow in our kernels, though not in eager's.
_LARGEST_PRODUCT = 1e37
# Under this, the products' own squares underflow.
_LEAST_SQUARE = 1e-30


class Tally:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._faint, self._worst = Register(index(0)), Register(index(0))
        self._doubt = Register(double(0))
        self._excesses = {at: Register(double(0)) for at in (EXCESS, PASSED_EXCESS)}
        self._measures = Register(double(0)), Register(double(0))

    def count(self, faint: Expr, among: Expr) -> None:
        """Add one span."""
        faint, among = (let(tirx.Cast("int64", each)) for each in (faint, among))
        self._faint.value += faint * ONE_IN - among
        self._worst.value = tirx.max(self._worst.value, faint * 8 - among * DROWNED_EIGHTHS)

    def count_norm(self, mean: Expr, deviation: Expr) -> None:
        """Taking a mean away magnifies the noise of the products before by mean / deviation."""
        most = single(self._worker.sizes.most_magnified * ONE_IN)
        share = tirx.abs(mean) / (deviation * most)
        # Written so that a NaN counts as nothing.
        share = let(tirx.Select(share > 0.0, tirx.min(share, 1.0), 0.0))
        self._measures[0].value -= double(share * most * share * most + 1.0)
        self._measures[1].value -= double(1)
        self.count(share * _NORM_SPAN, index(_NORM_SPAN))
        self.require(deviation < math.inf)

    def weigh(self, squared_limit: Expr, squared_size: Expr, at: int = EXCESS) -> None:
        """Add the squares of some results, and of the size under which they would be faint."""
        self._excesses[at].value += squared_limit * double(QUANTILE**-2) - squared_size

    def measure(self, squared_limit: Expr, squared_size: Expr) -> None:
        """The same, for the step's noise."""
        margin = double(self._worker.sizes.margin)
        self._measures[0].value -= squared_limit / (margin * margin)
        self._measures[1].value -= squared_size

    def require(self, is_finite: Expr) -> None:
        self._doubt.value = tirx.Select(is_finite, self._doubt.value, double(math.nan))

    def close(self) -> None:
        cells = self._worker.tensors[TALLY].row(0, self._worker.number)
        drowned = self._worst.value >= _BEYOND_CHANCE * 8
        faint = tirx.Select(drowned, double(math.inf), double(self._faint.value))
        (cells + FAINT).store(faint + self._doubt.value)
        measures = zip((NOISE, SIZE), self._measures, strict=True)
        for at, total in (*self._excesses.items(), *measures):
            (cells + at).store(total.value)


class Finisher:
    """Takes a layer's products through its epilogue to memory. This one judges nothing."""

    def __init__(self, product: Product, epilogue: Formula, ragged: bool) -> None:
        self.worker, self.epilogue, self.ragged = product.worker, epilogue, ragged

    def note_row(self, row: Expr, step: Expr) -> None:
        """Say how coarsely a row of the block was rounded."""

    @contextmanager
    def strip(
        self, start: Expr, stop: Expr, steps: Callable[[Expr, int, Expr], Expr]
    ) -> Iterator[None]:
        """Finish a block's strip within this. `steps(panel, part, lane)` gives columns' steps."""
        self.start, self.stop = start, stop
        yield

    def finish(
        self, row: Expr, batch: Expr, pixel: Expr, sums: Sequence[Pointer], ahead: int
    ) -> None:
        """`sums` has each part's products, as if from column 0."""
        tensors = self.worker.tensors
        evaluate = self.epilogue.on_row(self.worker, batch, pixel)
        out = tensors["out"].row(batch, pixel)
        # A strip is too short for the hardware prefetcher, so prefetch the pixel `ahead` of this.
        streams = ("out", *self.epilogue.streams)
        upcoming = [tensors[name].row(batch, pixel + ahead) for name in streams]
        with self._columns(row) as (column, mask, inspect):
            for stream in upcoming:
                (stream + column).prefetch()
            products = [let((part + column).load()) for part in sums]
            (out + column).store(evaluate(column, mask, *products, inspect=inspect), mask)

    def close(self) -> None:
        pass

    @contextmanager
    def _columns(self, row: Expr) -> Iterator[tuple[Expr, Expr | None, Callable | None]]:
        with self.worker.columns(self.start, self.stop, self.ragged) as (column, mask):
            yield column, mask, None


class Judge(Finisher):
    """Also holds each result against its noise, which is its row's step times its column's.

    A row of zeros or a pruned column has a step of 0, and counts for nothing.
    """

    def __init__(self, product: Product, epilogue: Formula, ragged: bool) -> None:
        super().__init__(product, epilogue, ragged)
        self._tally, self._parts = Tally(product.worker), range(epilogue.parts)
        self._faint_below = let(single(product.worker.sizes.margin) * product.noise)
        self._is_lossy = product.arithmetic == "int8"
        self._ranges = [epilogue.passed_range(part) for part in self._parts]

    def note_row(self, row: Expr, step: Expr) -> None:
        (self.worker.scratch["row_steps"] + row).store(step)

    @contextmanager
    def strip(
        self, start: Expr, stop: Expr, steps: Callable[[Expr, int, Expr], Expr]
    ) -> Iterator[None]:
        self.start, self.stop = start, stop
        columns = self._note_columns(steps)
        self._rows, self._squares = Register(double(0)), Register(self.worker.splat(0.0))
        self._measures = [Register(self.worker.splat(0.0)) for _ in range(2 * self._is_lossy)]
        self._passed = [Register(self.worker.splat(0.0)) for _ in range(2 * any(self._ranges))]
        yield
        if self._passed:
            limit, size = (let(double(lane_sum(each.value))) for each in self._passed)
            with when(tirx.all(limit > double(_LEAST_SQUARE), limit < double(math.inf))):
                self._tally.weigh(limit, size, PASSED_EXCESS)
        if self._is_lossy:
            self._tally.measure(*(double(lane_sum(each.value)) for each in self._measures))
        rows, squares = self._rows.value, double(lane_sum(self._squares.value))
        self._tally.require(
            (rows + double(1)) * columns < double((_LARGEST_PRODUCT / NORM**2) ** 2)
        )
        limit = let(rows * columns * double(self._faint_below) * double(self._faint_below))
        with when(limit > double(_LEAST_SQUARE)):
            self._tally.weigh(limit, squares)

    def close(self) -> None:
        self._tally.close()

    def _noted(self, name: str, part: int, column: Expr) -> Pointer:
        return self.worker.scratch[name] + (part * self.worker.sizes.strip + column - self.start)

    def _note_columns(self, steps: Callable[[Expr, int, Expr], Expr]) -> Expr:
        """Store the columns' steps and each panel's count of nonzero ones. Sum their squares."""
        worker, isa = self.worker, self.worker.isa
        squares = Register(double(worker.splat(0.0)))
        with loop(self.start, self.stop, isa.panel) as first:
            for part in self._parts:
                live = Register(tirx.const(0, "int32"))
                with loop(0, isa.panel, isa.lanes) as lane:
                    step = let(steps(tirx.truncdiv(first, index(isa.panel)), part, lane))
                    self._noted("column_steps", part, first + lane).store(step)
                    live.value += lane_count(step > worker.splat(0.0))
                    squares.value += double(step) * double(step)
                self._noted("live", part, first).store(tirx.reinterpret("float32", live.value))
        return lane_sum(squares.value)

    @contextmanager
    def _columns(self, row: Expr) -> Iterator[tuple[Expr, Expr | None, Callable | None]]:
        worker, width = self.worker, self.worker.isa.panel
        step = let((worker.scratch["row_steps"] + row).scalar())
        self._rows.value += double(step) * double(step)
        below = let(worker.splat(step * self._faint_below))
        with loop(self.start, self.stop, width) as first:
            faint = [Register(tirx.const(0, "int32")) for _ in self._parts]
            stop = let(least(first + width, self.stop))
            with worker.columns(first, stop, self.ragged) as (column, mask):

                def inspect(part: int, product: Expr, result: Expr, gain: Expr | None) -> None:
                    limit = below * self._noted("column_steps", part, column).load()
                    limit = let(limit if gain is None else limit * tirx.abs(gain))
                    faint[part].value += lane_count(tirx.abs(result) < limit)
                    self._squares.value = product * product + self._squares.value
                    for total, value in zip(self._measures, (limit, result), strict=False):
                        total.value = value * value + total.value
                    if passed_range := self._ranges[part]:
                        self._add_passed(limit, result, *passed_range)

                yield column, mask, inspect
            for part in self._parts:
                live = tirx.reinterpret("int32", self._noted("live", part, first).scalar())
                self._tally.count(faint[part].value, tirx.Select(step > 0.0, live, 0))

    def _add_passed(self, limit: Expr, result: Expr, low: float, high: float) -> None:
        splat = self.worker.splat
        passes = result + limit > splat(low)
        size = tirx.min(result, splat(high)) if high < math.inf else result
        for total, value in zip(self._passed, (limit, size), strict=True):
            value = let(tirx.Select(passes, value, splat(0.0)))
            total.value = value * value + total.value


def judge_scratch(block: int, columns: int) -> dict[str, int]:
    """`columns` is the strip's, for all parts together."""
    return dict(row_steps=block, column_steps=columns, live=columns)
