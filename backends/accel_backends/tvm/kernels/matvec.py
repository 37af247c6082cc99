"""A dense layer on a few rows, as in decoding, where reading the weights takes all the time.

It shares `gemm`'s packed weights and its formulas. Each thread packs every row, and then streams
one unbroken run of panels through a single register tile.
"""

import functools
from dataclasses import dataclass, replace

from ..isa import InstructionSet
from .builder import Expr, Pointer, Worker, chunks, divide, index, least, let, loop
from .gemm import Gemm, gemm
from .launch import CACHE_LINE_WORDS, Launch
from .layer import Layer
from .product import Product

WORDS_AHEAD = 256


@dataclass(frozen=True)
class MatVec(Gemm):
    rows: int

    def emit(self, worker: Worker) -> None:
        n, width, product = worker.sizes, worker.isa.panel, Product(worker, self.arithmetic)
        weights, (start, stop) = worker.tensors["weights"], worker.share(chunks(n.columns, width))
        with loop(0, WORDS_AHEAD, CACHE_LINE_WORDS) as at:
            (weights.row(start) + at).prefetch()
        self._pack(worker, product, index(0), index(self.rows))
        rows = [(worker.scratch["packed"] + i * n.row_stride).fixed() for i in range(self.rows)]
        sums = [(worker.scratch["sums"] + i * n.sums_stride).fixed() for i in range(self.rows)]
        with loop(start, stop, divide(n.strip, width)[0]) as first:
            columns = (
                let(first * width),
                let(least(least(first * width + n.strip, stop * width), n.columns)),
            )
            with loop(*columns, width) as column, loop(self.parts) as part:
                panel = weights.row(divide(column, width)[0], part)
                prefetch = functools.partial(_prefetch, panel + WORDS_AHEAD, width)
                offset = let(part * n.strip + column - columns[0])
                product.store_tile(rows, panel, prefetch, [row + offset for row in sums])
            with loop(self.rows) as row:
                self._finish(worker, row, *divide(row, n.pixels), *columns)


def _prefetch(start: Pointer, width: int, word: Expr) -> None:
    for at in range(0, width, CACHE_LINE_WORDS):
        (start + word * width + at).prefetch(level=1)


def suits_matvec(isa: InstructionSet, layer: Layer) -> bool:
    return not layer.windowed and layer.batch * layer.pixels < isa.tile_rows


def matvec(isa: InstructionSet, layer: Layer) -> Launch:
    launch = gemm(isa, layer)
    return replace(launch, kernel=MatVec(**vars(launch.kernel), rows=layer.batch * layer.pixels))
