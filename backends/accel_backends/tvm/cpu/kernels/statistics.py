"""The statistics of layer, RMS and group normalisation.

Applying them is pointwise, and is left to the prologue of the kernel that comes next. Variances
are taken about the mean, so they hold when the mean is far larger than the spread. Such a
mean magnifies the noise of the products before, so it goes into a tally.
"""

from dataclasses import dataclass

from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, loop
from ..isa import InstructionSet
from .judge import Tally
from .launch import TALLY, Launch
from .thread import Register, Worker, divide, double, lane_sum, least, let, single

MAX_PARTS = 64
MIN_PART_ROWS = 32
ROWS_AHEAD = 16
# For a norm with no product before it that could be more exact.
UNWATCHED = 2**40


@dataclass(frozen=True)
class RowStatistics:
    """Gives each row its mean (0 unless `centred`) and its inverse standard deviation."""

    epsilon: float
    centred: bool
    ragged: bool

    def emit(self, worker: Worker) -> None:
        n, tally = worker.sizes, Tally(worker)
        with loop(*worker.share(n.batch * n.rows)) as task:
            batch, row = divide(task, n.rows)
            x, out = (worker.tensors[name].row(batch, row) for name in ("x", "out"))
            total, squares = Register(worker.splat(0.0)), Register(worker.splat(0.0))
            if self.centred:
                with worker.columns(0, n.columns, self.ragged) as (column, mask):
                    total.value += (x + column).load(mask)
            mean = let(lane_sum(total.value) / single(n.columns))
            with worker.columns(0, n.columns, self.ragged) as (column, mask):
                deviation = let(worker.keep(mask, (x + column).load(mask) - worker.splat(mean)))
                squares.value = deviation * deviation + squares.value
            out.store(mean)
            variance = lane_sum(squares.value) / single(n.columns)
            deviation = let(tirx.sqrt(variance + self.epsilon))
            (out + 1).store(1.0 / deviation)
            tally.count_norm(mean, deviation)
        tally.close()


@dataclass(frozen=True)
class ChannelMoments:
    """Welford's running mean and squared deviations of each channel, over one part of the rows."""

    ragged: bool

    def emit(self, worker: Worker) -> None:
        n = worker.sizes
        with loop(*worker.share(n.batch * n.parts)) as task:
            batch, part = divide(task, n.parts)
            means = worker.tensors["out"].row(batch, part)
            squares = means + n.padded
            with loop(0, 2 * n.padded, worker.isa.lanes) as column:
                (means + column).store(worker.splat(0.0))
            first = let(part * n.part_rows)
            with loop(least(n.part_rows, n.rows - first)) as row:
                x = worker.tensors["x"].row(batch, first + row)
                upcoming = x + ROWS_AHEAD * worker.tensors["x"].row_stride
                weight = let(worker.splat(1.0 / single(row + 1)))
                with worker.columns(0, n.columns, self.ragged) as (column, mask):
                    (upcoming + column).prefetch()
                    value, mean = let((x + column).load(mask)), let((means + column).load())
                    deviation = let(value - mean)
                    mean = let(deviation * weight + mean)
                    (means + column).store(mean)
                    (squares + column).store(deviation * (value - mean) + (squares + column).load())


@dataclass(frozen=True)
class GroupAffine:
    """Joins the moments by group. Gives each channel a scale, and then each a shift."""

    epsilon: float

    def emit(self, worker: Worker) -> None:
        n, tensors, tally = worker.sizes, worker.tensors, Tally(worker)
        with loop(*worker.share(n.batch * n.groups)) as task:
            batch, group = divide(task, n.groups)
            channels = let(group * n.group_size), let((group + 1) * n.group_size)

            def average(centre: Expr | None) -> Expr:
                """The group's mean, or its variance about `centre`."""
                total = Register(tirx.const(0, "float64"))
                with loop(n.parts) as part, loop(*channels) as channel:
                    count = double(least(n.part_rows, n.rows - part * n.part_rows))
                    moments = tensors["moments"].row(batch, part) + channel
                    mean = double(moments.scalar())
                    if centre is None:
                        total.value += count * mean
                    else:
                        within = double((moments + n.padded).scalar())
                        total.value += within + count * (mean - centre) * (mean - centre)
                return let(total.value / double(n.rows * n.group_size))

            mean = average(None)
            deviation = let(tirx.sqrt(average(mean) + tirx.const(self.epsilon, "float64")))
            gain, bias, out = (
                tensors["gain"].start,
                tensors["bias"].start,
                tensors["out"].row(batch),
            )
            with loop(*channels) as channel:
                scale = let(double((gain + channel).scalar()) / deviation)
                shift = double((bias + channel).scalar()) - mean * scale
                (out + channel).store(single(scale))
                (out + n.columns + channel).store(single(shift))
            tally.count_norm(single(mean), single(deviation))
        tally.close()


def row_statistics(
    isa: InstructionSet,
    shape: tuple[int, int, int],
    epsilon: float,
    centred: bool,
    most_magnified: int = UNWATCHED,
) -> Launch:
    batch, rows, columns = shape
    kernel = RowStatistics(epsilon, centred, columns % isa.lanes != 0)
    sizes = dict(batch=batch, rows=rows, columns=columns, most_magnified=most_magnified)
    return Launch(kernel, (TALLY, "x"), (batch, rows, 2), sizes)


def group_statistics(
    isa: InstructionSet,
    shape: tuple[int, int, int],
    groups: int,
    epsilon: float,
    most_magnified: int = UNWATCHED,
) -> tuple[Launch, Launch]:
    batch, rows, columns = shape
    part_rows = max(MIN_PART_ROWS, ceil_div(rows, MAX_PARTS))
    parts, padded = ceil_div(rows, part_rows), round_up(columns, isa.lanes)
    sizes = dict(
        batch=batch, rows=rows, columns=columns, parts=parts, part_rows=part_rows, padded=padded
    )
    return (
        Launch(ChannelMoments(padded != columns), ("x",), (batch, parts, 2 * padded), sizes),
        Launch(
            GroupAffine(epsilon),
            (TALLY, "moments", "gain", "bias"),
            (batch, 1, 2 * columns),
            sizes
            | dict(groups=groups, group_size=columns // groups, most_magnified=most_magnified),
        ),
    )
