"""Linear layers, and direct convolution as an implicit matrix product.

Each output pixel is one row, which holds the channels of every tap of its window. A block of
rows goes through the prologue and is packed; it is multiplied by a strip of weights at a time;
and the strip goes through the epilogue to memory. In between, all stays in one thread's cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ...tir.builder import Expr, index, loop, when
from ..formats import Arithmetic
from ..isa import InstructionSet
from .arithmetics import product_in
from .blocks import SLICE_WORDS, blocks_and_strips, even_block, packed_sizes, row_stride
from .fetcher import Stream
from .formula import Formula
from .frames import window_frames
from .judge import Finisher, Judge, judge_scratch
from .launch import TALLY, Launch
from .layer import Layer
from .product import Product
from .rotation import rotate_row
from .thread import Pointer, Register, Worker, chunks, divide, let

BLOCK_WORDS, STREAMED_WORDS = 48 * 1024, 640 * 1024
WIDE = 1024
MIN_BLOCK, MAX_BLOCK = 96, 192
STRIP = 128
# After short sums the epilogue takes much of the time, and is quicker on longer runs of memory.
SHORT_SUM, LONG_STRIP = 512, 384
ROWS_AHEAD = 4
# More of a tensor than this would leave the second-level cache before its block comes.
MAX_FETCHED_WORDS = 2**17


@dataclass(frozen=True)
class Gemm:
    arithmetic: Arithmetic
    prologue: Formula
    epilogue: Formula
    parts: int
    windowed: bool
    framed: bool
    ragged_in: bool
    ragged_out: bool

    def emit(self, worker: Worker) -> None:
        n, product = worker.sizes, product_in(worker, self.arithmetic)
        kind = Judge if product.scaled else Finisher
        finisher = kind(product, self.epilogue, self.ragged_out)
        streams = self._streams(worker)

        def pack_block(first: Expr, count: Expr) -> None:
            for name, stream in streams.items():
                following = worker.tensors[name].row(*divide(first + count, n.pixels))
                stream.fetched.value = following.offset
            with loop(count) as row:
                squares = self._gather(worker, *divide(first + row, n.pixels))
                staged, packed = worker.scratch["row"], worker.scratch["packed"]
                if self.arithmetic == "int8":
                    rotate_row(worker, staged, n.words * product.per_word)
                [step] = product.pack_into([packed], row, [staged], [squares])
                finisher.note_row(row, step)

        def column_steps(panel: Expr, part: int, lane: Expr) -> Expr:
            return product.column_steps(worker.tensors["weights"].row(panel, part) + lane)

        with blocks_and_strips(worker, n.batch * n.pixels, pack_block) as task:
            first, count, start, stop = task
            self._multiply(worker, product, count, start, stop, list(streams.values()))
            with finisher.strip(start, stop, column_steps), loop(count) as row:
                sums = (worker.scratch["sums"] + (row * n.sums_stride - start)).fixed()
                parts = [sums + part * n.strip for part in range(self.parts)]
                finisher.finish(row, *divide(first + row, n.pixels), parts, ROWS_AHEAD)
        finisher.close()

    def _streams(self, worker: Worker) -> dict[str, Stream]:
        """Those of the tensors that change from block to block, the most pressing first."""
        n, streams = worker.sizes, {}
        inputs = () if self.windowed else self.prologue.streams
        panels = chunks(n.columns, worker.isa.panel) * self.parts
        for name in (*inputs, *self.epilogue.streams, "out"):
            tensor, width = worker.tensors[name], n.channels if name in inputs else n.columns
            wanted = tirx.all(tensor.row_stride == width, n.block * width <= MAX_FETCHED_WORDS)
            share = let(tirx.Select(wanted, chunks(width, panels), index(0)))
            streams[name] = Stream(tensor.start, Register(index(0)), share)
        return streams

    def _gather(self, worker: Worker, batch: Expr, pixel: Expr) -> Expr:
        """Fill the "row" scratch with one output pixel's inputs, and return their squares."""
        n, row = worker.sizes, worker.scratch["row"]
        # Two sums take turns, so that neither waits for its last addition.
        squares, resting = Register(worker.splat(0.0)), Register(worker.splat(0.0))

        def copy(source: Expr, target: Pointer, count: Expr) -> None:
            evaluate = self.prologue.on_row(worker, batch, source)
            with worker.columns(0, count, self.ragged_in) as (channel, mask):
                value = let(worker.keep(mask, evaluate(channel, mask)))
                (target + channel).store(value)
                added = let(value * value + squares.value)
                squares.value = resting.value
                resting.value = added

        if not self.windowed:
            copy(pixel, row, n.channels)
            return squares.value + resting.value
        out_y, out_x = divide(pixel, n.out_size_x)
        out_t, out_y = divide(out_y, n.out_size_y) if self.framed else (None, out_y)
        top, left = let(out_y * n.stride_y - n.padding_y), let(out_x * n.stride_x - n.padding_x)
        run = self._taps_at_once(worker, left)
        # Taps lie end to end: each one's last vector is overwritten by the next one's first.
        with (
            loop(n.window_y) as tap_y,
            loop(0, n.window_x, run) as tap_x,
            window_frames(worker, out_t) as frame,
        ):
            y, x = let(top + tap_y * n.dilation_y), let(left + tap_x * n.dilation_x)
            target = (row + (tap_y * n.window_x + tap_x) * n.channels + frame.first_channel).fixed()
            y, x = let(y >> n.doublings), let(x >> n.doublings)
            inside = let(tirx.all(frame.is_real, y >= 0, y < n.in_size_y, x >= 0, x < n.in_size_x))
            count = let(run * n.frame_channels)
            with when(inside):
                copy(frame.first_pixel + y * n.in_size_x + x, target, count)
            with when(tirx.Not(inside)), loop(0, count, worker.isa.lanes) as channel:
                (target + channel).store(worker.splat(0.0))
        (row + n.window_y * n.window_x * n.channels).store(worker.splat(0.0))
        return squares.value + resting.value

    def _taps_at_once(self, worker: Worker, left: Expr) -> Expr:
        """A line of the window is one copy where its pixels lie end to end, as a picture's do."""
        if self.framed or len(self.prologue.steps) > 1 or not self.prologue.streams:
            return 1
        n, source = worker.sizes, worker.tensors[self.prologue.streams[0]]
        adjacent = tirx.all(source.row_stride == n.channels, n.dilation_x == 1, n.doublings == 0)
        whole = tirx.all(adjacent, left >= 0, left + n.window_x <= n.in_size_x)
        return let(tirx.Select(whole, n.window_x, index(1)))

    def _multiply(
        self,
        worker: Worker,
        product: Product,
        count: Expr,
        start: Expr,
        stop: Expr,
        streams: Sequence[Stream],
    ) -> None:
        n, width, weights = worker.sizes, worker.isa.panel, worker.tensors["weights"]
        with loop(start, stop, width) as column, loop(self.parts) as part:
            panel = weights.row(divide(column, width)[0], part)
            out = (worker.scratch["sums"] + part * n.strip + (column - start)).fixed()
            upcoming = panel + n.panel_rows * width
            product.block(
                worker.scratch["packed"], count, panel, upcoming, out, n.sums_stride, streams
            )


def gemm(
    isa: InstructionSet,
    layer: Layer,
    block: int = 0,
    strip: int = 0,
    upsampled: bool = False,
    slice: int = 0,
) -> Launch:
    """`block` is the most rows in a block, and `strip` each part's columns.

    `slice` is the words that the paired loop sums at a time. For each, 0 is the default.
    """
    values = layer.taps * layer.channels
    packed = packed_sizes(isa, layer.arithmetic, values, slice or SLICE_WORDS)
    stride = packed["row_stride"]
    rows = layer.batch * layer.pixels
    # A sliced loop streams its rows, so a wide layer's need not stay in the second-level cache.
    sliced = isa.pairs(layer.arithmetic) or layer.arithmetic == "int8"
    streamed = sliced and layer.columns * layer.parts >= WIDE
    fitting = (STREAMED_WORDS if streamed else BLOCK_WORDS) // stride
    block = block or min(max(fitting, MIN_BLOCK), MAX_BLOCK)
    block = even_block(isa, layer.arithmetic, rows, block)
    is_short = isa.pairs(layer.arithmetic) and values <= SHORT_SUM
    strip = strip or (LONG_STRIP if is_short else STRIP) // layer.parts
    sums_stride = row_stride(strip * layer.parts)
    kernel = Gemm(
        layer.arithmetic,
        layer.prologue,
        layer.epilogue,
        layer.parts,
        windowed=layer.windowed,
        framed=layer.framed,
        ragged_in=layer.frame_channels % isa.lanes != 0,
        ragged_out=layer.columns % isa.lanes != 0,
    )
    sizes = layer.sizes | packed | dict(doublings=int(upsampled))
    sizes |= dict(pixels=layer.pixels, block=block, strip=strip, sums_stride=sums_stride)
    scratch = dict(row=values + isa.lanes, packed=block * stride, sums=block * sums_stride)
    scratch |= judge_scratch(block, strip * layer.parts)
    inputs = layer.inputs if layer.arithmetic == "fp32" else (TALLY, *layer.inputs)
    return Launch(
        kernel,
        inputs,
        layer.shape,
        sizes,
        scratch,
        layer.flops,
        batched=("batch",),
        overwritable=layer.epilogue.streams,
        claims=True,
    )
