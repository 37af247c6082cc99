"""Linear layers, and convolution as an implicit matrix product, on tensor cores.

    out[pixel][column] = epilogue(sum of x[pixel moved by tap][channel] w[column][tap][channel])

A block computes a tile of pixels by columns. Slices of both operands, `depth` words long, pass
through a ring of `stages` buffers in shared memory, so that copies run ahead of the products.
Padding and a 2x upsampling only change which address a copy reads.

Where there are too few tiles to fill the GPU, each tile's sum is split among several blocks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...runtime.layout import ceil_div
from ...tir.builder import Expr, let, when
from ...tir.formula import Formula
from ...tir.geometry import Geometry, Pair
from .formula import evaluate
from .launch import MAX_DYNAMIC_BYTES, Launch
from .split_sums import MAX_TILES, join, scratch_bytes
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
    barrier,
    divide,
    dynamic_shared,
    loop,
    unrolled,
)

MAX_SUMS_PER_THREAD, MAX_THREADS_WITH_MOST_SUMS = 128, 256
# The parts of split sums should stay in the GPU's cache.
MAX_SPLITS, MIN_SPLIT_STEPS, MAX_SPLIT_SUMS = 32, 4, 3 * 2**20
# Rough costs, in a multiprocessor's multiplications: of copying a 16-bit operand in, of which half
# is hidden behind the products, and of writing or reading one sum. No GPU has measured them.
_OPERAND_COST, _SUM_COST = 32, 128


@dataclass(frozen=True)
class Tile:
    """The schedule: a block's share of the result, its warps, and its ring of buffers."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    depth: int
    stages: int

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across

    @property
    def warp_size(self) -> Pair:
        return self.rows // self.warps_down, self.columns // self.warps_across

    @property
    def stage_words(self) -> int:
        return (self.rows + self.columns) * self.depth

    @property
    def shared_bytes(self) -> int:
        return 4 * self.stages * self.stage_words

    @property
    def sums(self) -> int:
        """Each thread's."""
        return self.rows * self.columns // self.threads

    @property
    def rows_per_copy(self) -> int:
        return self.threads * CHUNK // self.depth

    @property
    def is_legal(self) -> bool:
        return (
            all(size % 16 == 0 for size in self.warp_size)
            and all(size % self.rows_per_copy == 0 for size in (self.rows, self.columns))
            and self.sums <= MAX_SUMS_PER_THREAD
            and self.sums * self.threads <= MAX_SUMS_PER_THREAD * MAX_THREADS_WITH_MOST_SUMS
            and self.shared_bytes <= MAX_DYNAMIC_BYTES
        )

    def place(self, stage: Expr, row: Expr, chunk: Expr) -> Expr:
        """Chunks are permuted so that those of eight rows lie in different banks."""
        chunks = self.depth // CHUNK
        moved = chunk ^ (row // (8 // chunks) % chunks)
        return stage * self.stage_words + row * self.depth + moved * CHUNK


_SIZES = (32, 64, 128, 256), (16, 32, 64, 128, 256), (2, 4), (1, 2, 4), (16, 32), (2, 3, 4)
TILES = tuple(tile for tile in itertools.starmap(Tile, itertools.product(*_SIZES)) if tile.is_legal)
# The default is one of these. Only 16-bit products have registers for a warp's 64 x 64 sums.
_LARGEST = Tile(128, 256, 2, 4, 16, 4), Tile(128, 128, 2, 2, 16, 3)
_LARGE, _SMALL = Tile(128, 64, 2, 2, 16, 4), Tile(64, 64, 2, 2, 32, 3)
_NARROW = Tile(128, 16, 4, 1, 32, 2)


@dataclass(frozen=True)
class Product(Geometry):
    """A layer without its epilogue."""

    arithmetic: Arithmetic

    def grid(self, tile: Tile) -> Pair:
        down = ceil_div(self.batch * self.pixels, tile.rows)
        return down, ceil_div(self.columns * self.parts, tile.columns)

    def steps(self, tile: Tile) -> int:
        """The slices of one whole sum."""
        return self.taps * ceil_div(self.channels, tile.depth * VALUES_PER_WORD[self.arithmetic])

    def default_tile(self, multiprocessors: int) -> Tile:
        if self.columns * self.parts <= _NARROW.columns:
            return _NARROW
        tiles = [_SMALL, *[_LARGE] * (self.arithmetic != "fp32")]
        tiles += _LARGEST if self.arithmetic in HALVES else ()
        return min(tiles, key=lambda tile: self._best_split(tile, multiprocessors))

    def splits(self, tile: Tile, multiprocessors: int) -> int:
        return self._best_split(tile, multiprocessors)[-1]

    def _best_split(self, tile: Tile, multiprocessors: int) -> tuple[bool, int, int]:
        """Whether it leaves multiprocessors idle, its estimated time, and the number of splits."""
        tiles, steps, area = math.prod(self.grid(tile)), self.steps(tile), tile.rows * tile.columns
        step_cost = 2 * tile.depth * (area + _OPERAND_COST * (tile.rows + tile.columns))

        def rated(wanted: int) -> tuple[bool, int, int]:
            share = ceil_div(steps, wanted)
            splits = ceil_div(steps, share)
            waves = ceil_div(tiles * splits, multiprocessors)
            joining = (waves + splits) * (splits > 1)
            time = waves * share * step_cost + (waves + joining) * area * _SUM_COST
            return tiles * splits < multiprocessors, time, splits

        may_split = tiles < min(2 * multiprocessors, MAX_TILES)
        most = min(steps // MIN_SPLIT_STEPS, MAX_SPLITS, MAX_SPLIT_SUMS // max(tiles * area, 1))
        return min(map(rated, range(1, max(most * may_split, 1) + 1)))


@dataclass(frozen=True)
class Gemm:
    arithmetic: Arithmetic
    tile: Tile
    epilogue: Formula
    parts: int
    window: Pair | None
    upsampled: bool
    width: int

    @property
    def threads(self) -> int:
        return self.tile.threads

    def emit(self, thread: Thread) -> None:
        n, tile = thread.sizes, self.tile
        number, split = divide(thread.block, n.splits)
        down, across = divide(number, n.tiles_across)
        corner = let(down * tile.rows), let(across * tile.columns)
        warp_down, warp_across = divide(thread.warp, tile.warps_across)
        in_tile = let(warp_down * tile.warp_size[0]), let(warp_across * tile.warp_size[1])
        ring, sums = dynamic_shared(tile.stages * tile.stage_words), Registers(tile.sums, fill=0)
        first = let(split * n.split_steps)
        fetch = self._fetcher(thread, ring, first, *corner)
        for stage in range(tile.stages - 1):
            fetch(stage)
        with loop(0, tirx.min(n.split_steps, n.steps - first)) as step:
            await_copies(tile.stages - 2)
            barrier()
            fetch(divide(step + (tile.stages - 1), tile.stages)[1])
            self._multiply(thread, ring, divide(step, tile.stages)[1], sums, *in_tile)
        await_copies()
        with when(join(thread, sums, tile.sums, ring, number, split)):
            self._finish(thread, sums, corner[0] + in_tile[0], corner[1] + in_tile[1])

    def _fetcher(
        self, thread: Thread, ring: Any, first: Expr, top: Expr, left: Expr
    ) -> Callable[[Expr], None]:
        """Return a function that starts to copy the next slice. Past the last, it gives zeros."""
        n, tile, per_word = thread.sizes, self.tile, VALUES_PER_WORD[self.arithmetic]
        row, chunk = divide(thread.number, tile.depth // CHUNK)
        readers = [
            *(
                self._pixel(thread, top + row + at)
                for at in range(0, tile.rows, tile.rows_per_copy)
            ),
            *(
                self._filter(thread, left + row + at)
                for at in range(0, tile.columns, tile.rows_per_copy)
            ),
        ]
        taps = self.window[0] * self.window[1] if self.window else 1
        tap, start = Registers(1, "int32"), Registers(1, "int32")
        tap[0], in_tap = divide(first, tirx.truncdiv(n.steps, taps))
        start[0] = in_tap * (tile.depth * per_word)

        def fetch(stage: Expr) -> None:
            channel = let(start[0] + chunk * (CHUNK * per_word))
            wanted = let(tirx.all(channel < n.channels, tap[0] < taps))
            for i, read in enumerate(readers):
                source, *inside = read(tap[0])
                target = tile.place(stage, row + i * tile.rows_per_copy, chunk)
                start_copy(ring, target, source + channel, tirx.all(wanted, *inside))
            close_group()
            start[0] += tile.depth * per_word
            with when(start[0] >= n.channels):
                start[0], tap[0] = 0, tap[0] + 1

        return fetch

    def _pixel(self, thread: Thread, row: Expr) -> Callable[[Expr], tuple[Pointer, ...]]:
        """For a tap: where this row's channels are, and the conditions for not being padding."""
        n, x = thread.sizes, thread.tensors["x"]
        batch, pixel = divide(tirx.min(row, n.rows - 1), n.pixels)
        if not self.window:
            start = x.row(batch, pixel)
            return lambda tap: (start,)
        picture, window_x = x.row(batch), self.window[1]
        out_y, out_x = divide(pixel, n.out_size_x)
        top, left = let(out_y * n.stride_y - n.padding_y), let(out_x * n.stride_x - n.padding_x)

        def read(tap: Expr) -> tuple[Pointer, ...]:
            tap_y, tap_x = divide(tap, window_x)
            # An arithmetic shift keeps the padding at -1.
            y = let((top + tap_y * n.dilation_y) >> int(self.upsampled))
            at = let((left + tap_x * n.dilation_x) >> int(self.upsampled))
            source = picture + (y * n.in_size_x + at) * x.row_stride
            return source, y >= 0, y < n.in_size_y, at >= 0, at < n.in_size_x

        return read

    def _filter(self, thread: Thread, row: Expr) -> Callable[[Expr], tuple[Pointer, ...]]:
        """Parts take turns every 8 rows, so that a thread ends with both products of a column."""
        n, part = thread.sizes, row // 8 % self.parts
        column = tirx.min(row // (8 * self.parts) * 8 + row % 8, n.columns - 1)
        start = thread.tensors["weights"].row(part, column)
        return lambda tap: (start + tap * n.channels,)

    def _multiply(
        self, thread: Thread, ring: Any, stage: Expr, sums: Registers, top: Expr, left: Expr
    ) -> None:
        tile, (height, width) = self.tile, self.tile.warp_size

        def load(row: Expr, chunk: int) -> list[Expr]:
            at = tile.place(stage, row + thread.lane % 16, chunk + thread.lane // 16)
            return load_matrices(ring, at)

        for chunk in range(0, tile.depth // CHUNK, 2):
            filters = [
                half
                for at in range(0, width, 16)
                for half in right_halves(self.arithmetic, load(tile.rows + left + at, chunk))
            ]
            for i in range(height // 16):
                pixels = Fragment.of(self.arithmetic, load(top + 16 * i, chunk))
                for j, right in enumerate(filters):
                    accumulate(self.arithmetic, sums, i * len(filters) + j, pixels, right)

    def _finish(self, thread: Thread, sums: Registers, top: Expr, left: Expr) -> None:
        """Edges repeat the last value and skip the store, so no branch holds the loads back."""
        n, (height, width) = thread.sizes, self.tile.warp_size
        with unrolled(height // 8) as i:
            row = let(top + 8 * i + thread.lane // 4)
            batch, pixel = divide(tirx.min(row, n.rows - 1), n.pixels)
            out = thread.tensors["out"].row(batch, pixel)
            with unrolled(width // 8 // self.parts) as j, unrolled(2 // self.width) as odd:
                column = let(left // self.parts + 8 * j + thread.lane % 4 * 2 + odd)
                first = (i // 2 * (width // 8) + j * self.parts) * 4 + i % 2 * 2 + odd
                products = [sums.run(first + 4 * part, self.width) for part in range(self.parts)]
                place = batch, pixel, let(tirx.min(column, n.columns - self.width))
                values = evaluate(self.epilogue, thread, place, self.width, products)
                (out + place[2]).store(values, where=tirx.all(row < n.rows, column < n.columns))


def gemm(
    product: Product, tile: Tile, splits: int, epilogue: Formula, dtypes: Sequence[str]
) -> Launch:
    """`dtypes` are those of the epilogue's operands and of the result.

    The weights come as (part, column, tap * channel). Channels must fill whole chunks.
    """
    window = product.window if product.windowed else None
    width = 1 if product.columns % 2 else 2
    kernel = Gemm(
        product.arithmetic, tile, epilogue, product.parts, window, product.upsampled, width
    )
    down, across = product.grid(tile)
    sizes = dict(
        rows=product.batch * product.pixels,
        pixels=product.pixels,
        channels=product.channels,
        columns=product.columns,
        tiles_across=across,
        steps=product.steps(tile),
        splits=splits,
        split_steps=ceil_div(product.steps(tile), splits),
    )
    sizes |= product.by_axis("in_size", "out_size", "stride", "padding", "dilation")
    tensors = dict.fromkeys(("weights", "x"), OPERAND_DTYPE[product.arithmetic])
    tensors |= zip((*epilogue.operands, "out"), dtypes, strict=True)
    blocks = down * across * splits
    memory = tile.shared_bytes, scratch_bytes(blocks * tile.rows * tile.columns * (splits > 1))
    return Launch(kernel, tensors, product.shape, sizes, blocks, product.flops, *memory)
