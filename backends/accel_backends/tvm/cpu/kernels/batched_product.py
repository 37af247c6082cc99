"""out[b] = left[b] @ right[b] in fp32, where neither side is a layer's weights.

A slice of a panel of `right` is copied to the first-level cache. Register tiles then read the rows
of `left` where they lie. Either side may be stored transposed.
"""

from dataclasses import dataclass

from tvm import tirx

from ...runtime.layout import ceil_div
from ...tir.builder import Expr, index, loop
from ..isa import InstructionSet
from .launch import Launch
from .thread import Register, Worker, chunks, divide, least, let, transposed

# The rows that share one copy of a slice, and the terms of the sum that a slice has.
BLOCK, SLICE = 192, 128


@dataclass(frozen=True)
class BatchedProduct:
    vectors: int  # Across a panel.
    left_turned: bool
    right_turned: bool

    def emit(self, worker: Worker) -> None:
        n, width = worker.sizes, self.vectors * worker.isa.lanes
        panels, blocks = chunks(n.columns, width), chunks(n.rows, BLOCK)
        with loop(*worker.share(n.batch * blocks * panels)) as task:
            outer, panel = divide(task, panels)
            batch, block = divide(outer, blocks)
            column, stop = let(panel * width), let(least((block + 1) * BLOCK, n.rows))
            with loop(0, n.terms, SLICE) as first:
                count = let(least(SLICE, n.terms - first))
                copy = self._copy_turned if self.right_turned else self._copy
                copy(worker, batch, column, first, count)
                with loop(block * BLOCK, stop, worker.isa.tile_rows) as row:
                    # The last tile repeats its last row.
                    rows = [let(least(row + i, stop - 1)) for i in range(worker.isa.tile_rows)]
                    self._add_tile(worker, batch, rows, column, first, count)

    def _lanes(self, worker: Worker) -> range:
        return range(0, self.vectors * worker.isa.lanes, worker.isa.lanes)

    def _copy(self, worker: Worker, batch: Expr, column: Expr, first: Expr, count: Expr) -> None:
        lanes = self._lanes(worker)
        with loop(count) as term:
            source = worker.tensors["right"].row(batch, first + term) + column
            for lane in lanes:
                value = (source + lane).load(
                    worker.first_lanes(worker.sizes.columns - column - lane)
                )
                (worker.scratch["slice"] + term * lanes.stop + lane).store(value)

    def _copy_turned(
        self, worker: Worker, batch: Expr, column: Expr, first: Expr, count: Expr
    ) -> None:
        width, side = self._lanes(worker).stop, worker.isa.lanes
        with loop(0, width, side) as lane, worker.columns(0, count, True) as (term, mask):
            sources = (least(column + lane + i, worker.sizes.columns - 1) for i in range(side))
            right = worker.tensors["right"]
            square = [(right.row(batch, each) + first + term).load(mask) for each in sources]
            for i, vector in enumerate(transposed(square)):
                (worker.scratch["slice"] + (term + i) * width + lane).store(vector)

    def _add_tile(
        self, worker: Worker, batch: Expr, rows: list[Expr], column: Expr, first: Expr, count: Expr
    ) -> None:
        left, lanes = worker.tensors["left"], self._lanes(worker)
        targets = [worker.tensors["out"].row(batch, row) + column for row in rows]
        wanted = let(worker.sizes.columns - column)
        begun = let(tirx.Select(first > 0, wanted, index(0)))
        sums = [
            [Register((target + lane).load(worker.first_lanes(begun - lane))) for lane in lanes]
            for target in targets
        ]
        if self.left_turned:
            starts, step = [left.row(batch, first) + row for row in rows], left.row_stride
        else:
            starts, step = [left.row(batch, row) + first for row in rows], 1
        starts = [start.fixed() for start in starts]
        with loop(count) as term:
            line = worker.scratch["slice"] + term * lanes.stop
            vectors = [let((line + lane).load()) for lane in lanes]
            for start, totals in zip(starts, sums, strict=True):
                factor = let((start + term * step).splat())
                for total, vector in zip(totals, vectors, strict=True):
                    total.value = factor * vector + total.value
        for target, totals in zip(targets, sums, strict=True):
            for lane, total in zip(lanes, totals, strict=True):
                (target + lane).store(total.value, worker.first_lanes(wanted - lane))


def batched_product(
    isa: InstructionSet, shape: tuple[int, int, int], terms: int, turned: list[bool]
) -> Launch:
    batch, rows, columns = shape
    vectors = min(isa.tile_vectors, 2 * ceil_div(columns, 2 * isa.lanes))
    sizes = dict(batch=batch, rows=rows, columns=columns, terms=terms)
    scratch = dict(slice=SLICE * vectors * isa.lanes)
    flops = 2 * batch * rows * columns * terms
    return Launch(BatchedProduct(vectors, *turned), ("left", "right"), shape, sizes, scratch, flops)
