"""A convolution in fp32 in which each channel has one filter of its own, with channels last.

The filters come as (tap, channel). A thread goes along a line of the result in a band of channels
that is narrow enough for its filters and its window to stay in the first-level cache.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from ...tir.builder import Expr, index, loop
from ...tir.geometry import PAIRS, Geometry
from ..isa import InstructionSet
from .launch import Launch
from .thread import Register, Worker, chunks, divide, least, let

BAND = 256
# Sums that are under way at once.
VECTORS = 4
PIXELS_AHEAD = 2


class _Window(NamedTuple):
    """Along one axis, the pairs of an input pixel and a tap that one pixel of the result has."""

    count: Expr
    first_pixel: Expr
    pixel_step: Expr
    first_tap: Expr
    tap_step: Expr

    def pair(self, number: Expr) -> tuple[Expr, Expr]:
        return self.first_pixel + number * self.pixel_step, self.first_tap + number * self.tap_step


@dataclass(frozen=True)
class Depthwise:
    transposed: bool
    ragged: bool

    def emit(self, worker: Worker) -> None:
        n = worker.sizes
        bands = chunks(n.channels, BAND)
        with loop(*worker.share(n.batch * bands * n.out_size_y)) as task:
            outer, y = divide(task, n.out_size_y)
            batch, band = divide(outer, bands)
            span = let(band * BAND), let(least((band + 1) * BAND, n.channels))
            along_y = self._window(worker, "y", y)
            with loop(n.out_size_x) as x:
                along_x = self._window(worker, "x", x)
                with loop(*span, VECTORS * worker.isa.lanes) as channel:
                    self._pixel(worker, batch, y * n.out_size_x + x, channel, along_y, along_x)

    def _pixel(
        self,
        worker: Worker,
        batch: Expr,
        pixel: Expr,
        channel: Expr,
        along_y: _Window,
        along_x: _Window,
    ) -> None:
        n, tensors = worker.sizes, worker.tensors
        lanes = range(0, VECTORS * worker.isa.lanes, worker.isa.lanes)
        masks = {
            lane: worker.first_lanes(n.channels - channel - lane) if self.ragged else None
            for lane in lanes
        }
        bias = tensors["bias"].row(0) + channel
        sums = {lane: Register((bias + lane).load(mask)) for lane, mask in masks.items()}
        with loop(along_y.count) as line, loop(along_x.count) as column:
            (y, tap_y), (x, tap_x) = along_y.pair(line), along_x.pair(column)
            source = tensors["x"].row(batch, y * n.in_size_x + x) + channel
            filters = tensors["filters"].row(0, tap_y * n.window_x + tap_x) + channel
            for lane, mask in masks.items():
                sums[lane].value += (source + lane).load(mask) * (filters + lane).load(mask)
        # A band is too short for the hardware prefetcher. The window's last line is the new one.
        (y, _), (x, _) = (each.pair(each.count - 1) for each in (along_y, along_x))
        upcoming = tensors["x"].row(batch, y * n.in_size_x + x + PIXELS_AHEAD) + channel
        out, next_out = (tensors["out"].row(batch, pixel + i) + channel for i in (0, PIXELS_AHEAD))
        for lane, mask in masks.items():
            (upcoming + lane).prefetch()
            (next_out + lane).prefetch()
            (out + lane).store(sums[lane].value, mask)

    def _window(self, worker: Worker, axis: str, at: Expr) -> _Window:
        size, _, taps, stride, padding, gap = (vars(worker.sizes)[f"{x}_{axis}"] for x in PAIRS)
        if self.transposed:  # Pixel i meets the tap `at + padding - i * stride`.
            reach = let(at + padding + 1)
            first, stop = (chunks(tirx.max(x, index(0)), stride) for x in (reach - taps, reach))
            count = let(least(stop, size) - first)
            return _Window(count, first, 1, let(reach - 1 - first * stride), let(0 - stride))
        start = let(at * stride - padding)
        first, stop = (chunks(tirx.max(x - start, index(0)), gap) for x in (index(0), size))
        return _Window(let(least(stop, taps) - first), let(start + first * gap), gap, first, 1)


def depthwise(isa: InstructionSet, geometry: Geometry, transposed: bool) -> Launch:
    """`geometry` has the channels as its columns, each of which reads one."""
    kernel = Depthwise(transposed, ragged=geometry.columns % (VECTORS * isa.lanes) != 0)
    sizes = dict(batch=geometry.batch, channels=geometry.columns) | geometry.by_axis(*PAIRS)
    pixels = math.prod(geometry.in_size) if transposed else geometry.pixels
    flops = geometry.flops // geometry.pixels * pixels
    return Launch(kernel, ("x", "filters", "bias"), geometry.shape, sizes, flops=flops)
