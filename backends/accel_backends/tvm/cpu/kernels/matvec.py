"""A dense layer on a few rows, as in decoding, where reading the weights takes all the time.

It shares `gemm`'s packed weights and its formulas. Each thread packs every row, and then streams
one unbroken run of panels through a single register tile, in the plain loop.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...tir.builder import Expr, loop
from ..isa import InstructionSet
from .fetcher import Stream
from .gemm import Gemm, gemm
from .launch import Launch
from .layer import Layer
from .product import Product
from .thread import CACHE_LINE_WORDS, Pointer, Worker, divide, let

# A core streams at its full rate only with about 8 KiB on their way.
WORDS_AHEAD = 2048


@dataclass(frozen=True)
class MatVec(Gemm):
    rows: int

    def emit(self, worker: Worker) -> None:
        super().emit(replace(worker, isa=worker.isa.plain))

    def _multiply(
        self,
        worker: Worker,
        product: Product,
        count: Expr,
        start: Expr,
        stop: Expr,
        streams: Sequence[Stream],
    ) -> None:
        n, width = worker.sizes, worker.isa.panel
        rows = [(worker.scratch["packed"] + i * n.row_stride).fixed() for i in range(self.rows)]
        sums = [(worker.scratch["sums"] + i * n.sums_stride).fixed() for i in range(self.rows)]
        with loop(start, stop, width) as column, loop(self.parts) as part:
            panel = worker.tensors["weights"].row(divide(column, width)[0], part)
            prefetch = functools.partial(_fetch_row, panel, width)
            offset = let(part * n.strip + column - start)
            product.store_tile(rows, panel, prefetch, [row + offset for row in sums])


def _fetch_row(panel: Pointer, width: int, word: Expr) -> None:
    fetch_ahead(panel + word * width, width)


def fetch_ahead(start: Pointer, words: int) -> None:
    """Call this for each run of so many words that is read."""
    for at in range(0, words, CACHE_LINE_WORDS):
        (start + (WORDS_AHEAD + at)).prefetch()


def suits_matvec(isa: InstructionSet, layer: Layer) -> bool:
    return not layer.windowed and layer.batch * layer.pixels < isa.tile_rows


def matvec(isa: InstructionSet, layer: Layer) -> Launch:
    launch = gemm(isa.plain, layer)
    kernel = MatVec(**vars(launch.kernel), rows=layer.batch * layer.pixels)
    return replace(launch, kernel=kernel, batched=(), claims=False)
