"""The statistics of layer, RMS and group normalisation, in fp32 and about the mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as ir

from ...runtime.layout import ceil_div
from ...tir.builder import Expr, let, when
from .launch import Launch
from .thread import (
    WARP,
    Registers,
    Thread,
    across_lanes,
    barrier,
    divide,
    loop,
    real,
    reciprocal,
    shared,
    vector_width,
)

MAX_PARTS = 1024
MIN_PART_ROWS = 32


@dataclass(frozen=True)
class RowStatistics:
    """Some lanes of a warp give a row its mean (0 unless `centred`) and its inverse deviation."""

    epsilon: float
    centred: bool
    width: int
    lanes: int
    threads: int = 128

    def emit(self, thread: Thread) -> None:
        batch, row, inside = self.place(thread)
        first = tirx.all(thread.number % self.lanes < 1, inside)
        thread.tensors["out"].row(batch, row).store(self.of(thread, batch, row), where=first)

    def place(self, thread: Thread) -> tuple[Expr, Expr, Expr]:
        """Threads past the end repeat the last row, since the whole warp must shuffle."""
        n = thread.sizes
        line = let(thread.block * (self.threads // self.lanes) + thread.number // self.lanes)
        return *divide(tirx.min(line, n.lines - 1), n.rows), line < n.lines

    def columns(self, thread: Thread) -> Any:
        first = thread.number % self.lanes * self.width
        return loop(first, thread.sizes.columns, self.lanes * self.width)

    def of(self, thread: Thread, batch: Expr, row: Expr) -> list[Expr]:
        x = thread.tensors["x"].row(batch, row)

        def average(term: Callable[[Expr], Expr]) -> Expr:
            total = Registers(1, fill=0)
            with self.columns(thread) as column:
                total[0] = sum(map(term, (x + column).load(self.width)), total[0])
            return let(across_lanes(add, total[0], self.lanes) / real(thread.sizes.columns))

        mean = average(lambda value: value) if self.centred else real(0)
        variance = average(lambda value: (value - mean) * (value - mean))
        return [mean, let(tirx.rsqrt(variance + self.epsilon))]


@dataclass(frozen=True)
class ChannelMoments:
    """Welford's running mean and squared deviations of each channel, over one part of the rows."""

    width: int
    threads: int = 128

    def emit(self, thread: Thread) -> None:
        n = thread.sizes
        with when(thread.in_grid < n.items):
            line, vector = divide(thread.in_grid, n.vectors)
            batch, part = divide(line, n.parts)
            column, first = let(vector * self.width), let(part * n.part_rows)
            means, squares = Registers(self.width, fill=0), Registers(self.width, fill=0)
            with loop(0, tirx.min(n.part_rows, n.rows - first), unroll=8) as row:
                x = thread.tensors["x"].row(batch, first + row) + column
                weight = reciprocal(real(row + 1))
                for i, value in enumerate(x.load(self.width)):
                    deviation = let(value - means[i])
                    means[i] += deviation * weight
                    squares[i] += deviation * (value - means[i])
            out = thread.tensors["out"].row(batch, part) + column
            out.store(means.run(0, self.width))
            (out + n.columns).store(squares.run(0, self.width))


def block_sum(thread: Thread, value: Expr) -> Expr:
    warps = thread.count // WARP
    sums, total = shared(warps, "float32"), across_lanes(add, value)
    with when(thread.lane < 1):
        ir.buffer_store(sums, total, [thread.warp])
    barrier()
    return let(sum((sums[warp] for warp in range(1, warps)), sums[0]))


@dataclass(frozen=True)
class GroupAffine:
    """A block joins a group's moments. It gives each channel a scale, and then each a shift."""

    epsilon: float
    threads: int = 256

    def emit(self, thread: Thread) -> None:
        n, tensors = thread.sizes, thread.tensors
        batch, group = divide(thread.block, n.groups)
        first = let(group * n.group_size)

        def average(centre: Expr | None) -> Expr:
            """The group's mean, or its variance about `centre`."""
            total = Registers(1, fill=0)
            with loop(thread.number, n.parts * n.group_size, self.threads) as item:
                part, channel = divide(item, n.group_size)
                count = real(tirx.min(n.part_rows, n.rows - part * n.part_rows))
                moments = tensors["moments"].row(batch, part) + (first + channel)
                [mean] = moments.load()
                if centre is None:
                    total[0] += count * mean
                else:
                    [within] = (moments + n.columns).load()
                    total[0] += within + count * (mean - centre) * (mean - centre)
            return let(block_sum(thread, total[0]) / real(n.rows * n.group_size))

        mean = average(None)
        inverse = let(tirx.rsqrt(average(mean) + self.epsilon))
        with loop(first + thread.number, first + n.group_size, self.threads) as channel:
            [gain], [bias] = ((tensors[name].start + channel).load() for name in ("gain", "bias"))
            out, scale = tensors["out"].row(batch) + channel, let(gain * inverse)
            out.store([scale])
            (out + n.columns).store([bias - mean * scale])


def row_statistics(shape: Sequence[int], dtype: str, epsilon: float, centred: bool) -> Launch:
    batch, rows, columns = shape
    width = vector_width(columns)
    lanes = next((lanes for lanes in (8, 16) if lanes * width >= columns), WARP)
    kernel = RowStatistics(epsilon, centred, width, lanes)
    sizes = dict(lines=batch * rows, rows=rows, columns=columns)
    blocks = ceil_div(batch * rows * lanes, kernel.threads)
    return Launch(kernel, {"x": dtype, "out": "float32"}, (batch, rows, 2), sizes, blocks)


def group_statistics(
    shape: Sequence[int], dtypes: Sequence[str], groups: int, epsilon: float
) -> tuple[Launch, Launch]:
    """`dtypes` are those of the values, the gain and the bias."""
    batch, rows, columns = shape
    part_rows = max(MIN_PART_ROWS, ceil_div(rows, MAX_PARTS))
    parts, moments = ceil_div(rows, part_rows), ChannelMoments(vector_width(columns, 4))
    sizes = dict(rows=rows, columns=columns, parts=parts, part_rows=part_rows)
    vectors = columns // moments.width
    items = batch * parts * vectors
    return (
        Launch(
            moments,
            {"x": dtypes[0], "out": "float32"},
            (batch, parts, 2 * columns),
            sizes | dict(items=items, vectors=vectors),
            ceil_div(items, moments.threads),
        ),
        Launch(
            GroupAffine(epsilon),
            {"moments": "float32", "gain": dtypes[1], "bias": dtypes[2], "out": "float32"},
            (batch, 1, 2 * columns),
            sizes | dict(groups=groups, group_size=columns // groups),
            batch * groups,
        ),
    )
