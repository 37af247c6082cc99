"""3x3 convolution by Winograd's method: Y = Aᵀ[Σ_channels (G g Gᵀ) ⊙ (Bᵀ d B)]A.

The picture is cut into tiles. For a block of tiles, one thread transforms the input and packs
it as [point][tile][channel]; does one matrix product for each point and strip of output channels;
and transforms the strip back. The prologue runs as pixels are read and the epilogue as they are
written, so each activation crosses memory once.

A tile's pixels share its noise, so a bright one drowns the rest, in fp32 too.
"""

from dataclasses import dataclass

from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, index, loop
from ..formats import Arithmetic
from ..isa import InstructionSet
from ..schemes import SCHEMES
from .arithmetics import product_in
from .blocks import blocks_and_strips, even_block, packed_sizes, row_stride
from .formula import Formula
from .frames import Frame, window_frames
from .judge import Judge, judge_scratch
from .launch import TALLY, Launch
from .layer import Layer
from .product import Product
from .thread import Pointer, Register, Worker, as_float, as_int, divide, double, least, let, single

# Neighbouring tiles overlap, so their transformed columns are kept in a ring.
RING = 8
STRIP = 64
PIXELS_AHEAD = 2
# Each block reads all the weights, so blocks are larger where those outgrow the last-level cache.
# They are also larger for the paired loop, which gets through the weights sooner.
BLOCK, LARGE_BLOCK = 48, 96
CACHED_WEIGHT_BYTES = 24 * 2**20


@dataclass(frozen=True)
class Winograd:
    scheme: str
    arithmetic: Arithmetic
    prologue: Formula
    epilogue: Formula
    ragged_in: bool
    ragged_out: bool
    strip: int

    def emit(self, worker: Worker) -> None:
        n, scheme = worker.sizes, SCHEMES[self.scheme]
        product = product_in(worker, self.arithmetic, measured=True)
        judge = Judge(product, self.epilogue, self.ragged_out)

        def locate(tile: Expr) -> tuple[Expr, Expr, Expr, Expr]:
            line, tile_x = divide(tile, n.tiles_x)
            picture, tile_y = divide(line, n.tiles_y)
            return *divide(picture, n.out_size_t), tile_y, tile_x

        def pack_block(first: Expr, count: Expr) -> None:
            with loop(count) as tile:
                batch, t, tile_y, tile_x = locate(first + tile)
                left = let(tile_x * scheme.step)
                overlap = index(scheme.span - scheme.step)
                known = tirx.Select(tirx.any(tile == 0, tile_x == 0), index(0), overlap)
                with loop(left + known, left + scheme.span) as x, window_frames(worker, t) as frame:
                    self._transform_column(worker, batch, frame, tile_y * scheme.step, x)
                squared_step = Register(double(0))
                with loop(scheme.points) as point_y:
                    squared_step.value += self._transform_row(worker, product, tile, left, point_y)
                judge.note_row(tile, single(tirx.sqrt(squared_step.value)))

        def column_steps(panel: Expr, part: int, lane: Expr) -> Expr:
            """As of one tap. Each point's is about that times the point's gain."""
            total = Register(worker.splat(0.0))
            with loop(scheme.points**2) as point:
                total.value += product.column_steps(
                    worker.tensors["weights"].row(panel, point) + lane
                )
            return total.value * float(scheme.filter_gains.sum() ** -2)

        with blocks_and_strips(worker, n.tiles, pack_block) as task:
            first, count, start, stop = task
            self._multiply(worker, product, count, start, stop)
            with judge.strip(start, stop, column_steps), loop(count) as tile:
                self._transform_back(worker, tile, stop - start)
                self._finish(worker, judge, tile, *locate(first + tile))
        judge.close()

    def _ring(self, worker: Worker, x: Expr, point_y: Expr) -> Pointer:
        slot = (x & index(RING - 1)) * SCHEMES[self.scheme].points + point_y
        return (worker.scratch["ring"] + slot * worker.sizes.ring_stride).fixed()

    def _transform_column(
        self, worker: Worker, batch: Expr, frame: Frame, top: Expr, padded_x: Expr
    ) -> None:
        """Bᵀ d for one column of a tile. Pixels in the padding read a real one and are zeroed."""
        n, scheme = worker.sizes, SCHEMES[self.scheme]

        def clamp(position: Expr, size: Expr) -> Expr:
            return let(least(tirx.max(position, index(0)), size - 1))

        x = padded_x - n.padding_x
        safe_x, pixels, upcoming = clamp(x, n.in_size_x), [], []
        for y in (top + i - n.padding_y for i in range(scheme.span)):
            safe_y = clamp(y, n.in_size_y)
            inside = tirx.Cast("int32", tirx.all(frame.is_real, y == safe_y, x == safe_x))
            pixel = let(frame.first_pixel + safe_y * n.in_size_x + safe_x)
            pixels.append(
                (self.prologue.on_row(worker, batch, pixel), let(worker.splat(0 - inside)))
            )
            for name in self.prologue.streams:
                upcoming.append(worker.tensors[name].row(batch, pixel + PIXELS_AHEAD))
        targets = [self._ring(worker, padded_x, point) for point in range(scheme.points)]
        with worker.columns(0, n.frame_channels, self.ragged_in) as (channel, mask):
            for stream in upcoming:
                (stream + channel).prefetch()
            column = [
                let(as_float(as_int(evaluate(channel, mask)) & inside))
                for evaluate, inside in pixels
            ]
            for weights, target in zip(scheme.input_transform, targets, strict=True):
                (target + frame.first_channel + channel).store(worker.mix(weights, column), mask)

    def _transform_row(
        self, worker: Worker, product: Product, tile: Expr, left: Expr, point_y: Expr
    ) -> Expr:
        """(Bᵀ d) B for one row of a tile, packed. Returns its share of the tile's squared step."""
        n, scheme = worker.sizes, SCHEMES[self.scheme]
        sources = [self._ring(worker, left + x, point_y) for x in range(scheme.span)]
        points = range(scheme.points)
        staged = [(worker.scratch["row"] + point * n.ring_stride).fixed() for point in points]
        squares = [Register(worker.splat(0.0)) for _ in points]
        with worker.columns(0, n.channels, self.ragged_in) as (channel, mask):
            row = [let((source + channel).load(mask)) for source in sources]
            for point in points:
                value = worker.mix(scheme.input_transform[point], row)
                (staged[point] + channel).store(value)
                squares[point].value = value * value + squares[point].value
        blocks = [self._packed(worker, point_y * scheme.points + point) for point in points]
        steps = product.pack_into(blocks, tile, staged, [total.value for total in squares])
        shares = [double(share) for share in scheme.noise_shares.tolist()]
        along_y = shares[0]
        for point in points[1:]:
            along_y = tirx.Select(point_y == point, shares[point], along_y)
        terms = [
            share * double(step) * double(step) for share, step in zip(shares, steps, strict=True)
        ]
        return along_y * sum(terms[1:], terms[0])

    def _packed(self, worker: Worker, point: Expr) -> Pointer:
        return worker.scratch["packed"] + point * worker.sizes.point_stride

    def _multiply(
        self, worker: Worker, product: Product, count: Expr, start: Expr, stop: Expr
    ) -> None:
        weights, width = worker.tensors["weights"], worker.isa.panel
        points = SCHEMES[self.scheme].points ** 2
        first = divide(start, width)[0]
        with loop(points) as point, loop(start, stop, width) as column:
            number = divide(column, width)[0]
            last = column + width >= stop
            upcoming = weights.row(
                tirx.Select(last, first, number + 1), tirx.Select(last, point + 1, point)
            )
            out = (worker.scratch["sums"] + point * self.strip + (column - start)).fixed()
            rows, panel = self._packed(worker, point).fixed(), weights.row(number, point)
            product.block(rows, count, panel, upcoming, out, row_stride(points * self.strip))

    def _transform_back(self, worker: Worker, tile: Expr, width: Expr) -> None:
        """Aᵀ m A for one tile's strip, into the "tile" scratch."""
        scheme = SCHEMES[self.scheme]
        size = scheme.points
        sums = (worker.scratch["sums"] + tile * row_stride(size**2 * self.strip)).fixed()
        with loop(0, width, worker.isa.lanes) as lane:
            columns = []
            for x in range(size):
                column = [
                    let((sums + lane + (y * size + x) * self.strip).load()) for y in range(size)
                ]
                columns.append([worker.mix(weights, column) for weights in scheme.output_transform])
            for y, row in enumerate(zip(*columns, strict=True)):
                for x, weights in enumerate(scheme.output_transform):
                    target = worker.scratch["tile"] + lane + (y * scheme.outputs + x) * self.strip
                    target.store(worker.mix(weights, row))

    def _finish(
        self,
        worker: Worker,
        judge: Judge,
        tile: Expr,
        batch: Expr,
        t: Expr,
        tile_y: Expr,
        tile_x: Expr,
    ) -> None:
        n, size = worker.sizes, SCHEMES[self.scheme].outputs
        top, left = let(tile_y * size), let(tile_x * size)
        with (
            loop(least(size, n.out_size_y - top)) as y,
            loop(least(size, n.out_size_x - left)) as x,
        ):
            pixel = let((t * n.out_size_y + top + y) * n.out_size_x + left + x)
            sums = (worker.scratch["tile"] + ((y * size + x) * self.strip - judge.start)).fixed()
            judge.finish(tile, batch, pixel, [sums], ahead=size)


def winograd(
    isa: InstructionSet, layer: Layer, scheme_name: str, block: int = 0, strip: int = STRIP
) -> Launch:
    """`block` is the most tiles in a block, or 0 for the default."""
    scheme = SCHEMES[scheme_name]
    tiles_y, tiles_x = (ceil_div(size, scheme.outputs) for size in layer.out_size)
    tiles = layer.batch * layer.frames.out_size * tiles_y * tiles_x
    packed = packed_sizes(isa, layer.arithmetic, layer.channels)
    cached = 4 * scheme.points**2 * packed["words"] * layer.columns <= CACHED_WEIGHT_BYTES
    block = block or (BLOCK if cached and not isa.pairs(layer.arithmetic) else LARGE_BLOCK)
    block = even_block(isa, layer.arithmetic, tiles, block)
    ring_stride = row_stride(round_up(layer.channels, isa.lanes))
    point_stride = row_stride(block * packed["row_stride"])
    kernel = Winograd(
        scheme_name,
        layer.arithmetic,
        layer.prologue,
        layer.epilogue,
        ragged_in=layer.frame_channels % isa.lanes != 0,
        ragged_out=layer.columns % isa.lanes != 0,
        strip=strip,
    )
    sizes = (
        layer.sizes
        | packed
        | dict(
            tiles=tiles,
            tiles_y=tiles_y,
            tiles_x=tiles_x,
            point_stride=point_stride,
            ring_stride=ring_stride,
            block=block,
            strip=strip,
        )
    )
    scratch = dict(
        ring=RING * scheme.points * ring_stride,
        row=scheme.points * ring_stride,
        packed=scheme.points**2 * point_stride,
        sums=block * row_stride(scheme.points**2 * strip),
        tile=scheme.outputs**2 * strip,
    )
    scratch |= judge_scratch(block, strip)
    inputs = TALLY, *layer.inputs
    return Launch(
        kernel,
        inputs,
        layer.shape,
        sizes,
        scratch,
        layer.flops,
        batched=("tiles",),
        overwritable=layer.epilogue.streams,
        claims=True,
    )
