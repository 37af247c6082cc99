"""A normalisation and the formula that applies it, in one launch.

The threads that work out some statistics go on to read the same values again, now from a cache.
The formula gets the two statistics as its products: a row's mean and inverse deviation, or a
channel's scale and shift.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ...tir.builder import let, when
from ...tir.formula import Formula
from .formula import evaluate
from .launch import Launch
from .statistics import RowStatistics, block_sum, row_statistics
from .thread import Registers, Thread, divide, loop, real, vector_width

GROUP_THREADS = 512
# A larger group needs the bandwidth of more than one multiprocessor, and so launches of its own.
MAX_GROUP_VALUES = 2**17


@dataclass(frozen=True)
class RowNorm:
    statistics: RowStatistics
    formula: Formula

    @property
    def threads(self) -> int:
        return self.statistics.threads

    def emit(self, thread: Thread) -> None:
        rows = self.statistics
        batch, row, inside = rows.place(thread)
        both = [[value] * rows.width for value in rows.of(thread, batch, row)]
        out = thread.tensors["out"].row(batch, row)
        with when(inside), rows.columns(thread) as column:
            values = evaluate(self.formula, thread, (batch, row, column), rows.width, both)
            (out + column).store(values)


@dataclass(frozen=True)
class GroupNorm:
    """A block takes one group of one picture, and a thread some channels of every so many rows."""

    epsilon: float
    formula: Formula
    width: int
    threads: int = GROUP_THREADS

    def emit(self, thread: Thread) -> None:
        n, tensors = thread.sizes, thread.tensors
        batch, group = divide(thread.block, n.groups)
        line, vector = divide(thread.number, n.vectors)
        column = let((group * n.vectors + vector) * self.width)
        first = let(tirx.Select(line < n.lines, line, n.rows))  # Any threads left over are idle.

        # About one of the thread's own values, the sum of squares loses little to a large mean.
        [centre] = (tensors["x"].row(batch, tirx.min(line, n.rows - 1)) + column).load()
        sums = Registers(3, fill=0)
        with loop(first, n.rows, n.lines, unroll=4) as row:
            values = [
                let(x - centre) for x in (tensors["x"].row(batch, row) + column).load(self.width)
            ]
            sums[0] += real(self.width)
            sums[1] = sum(values, sums[1])
            sums[2] = sum((value * value for value in values), sums[2])
        count, total = sums[0], real(n.rows * n.vectors * self.width)
        offset = let(sums[1] / tirx.max(count, real(1)))
        mean = let(block_sum(thread, count * (centre + offset)) / total)
        apart = let(centre - mean + offset)
        squares = block_sum(thread, sums[2] - offset * sums[1] + count * apart * apart)
        inverse = let(tirx.rsqrt(squares / total + self.epsilon))

        gains, biases = ((tensors[x].start + column).load(self.width) for x in ("gain", "bias"))
        scales = [let(gain * inverse) for gain in gains]
        shifts = [let(bias - mean * scale) for bias, scale in zip(biases, scales, strict=True)]
        with loop(first, n.rows, n.lines, unroll=2) as row:
            place = batch, row, column
            values = evaluate(self.formula, thread, place, self.width, [scales, shifts])
            (tensors["out"].row(batch, row) + column).store(values)


def fits_a_block(shape: Sequence[int], groups: int) -> bool:
    size = shape[2] // groups
    return shape[1] * size <= MAX_GROUP_VALUES and size // vector_width(size) <= GROUP_THREADS


def row_norm(
    formula: Formula, shape: Sequence[int], dtypes: Sequence[str], epsilon: float, centred: bool
) -> Launch:
    """`dtypes` are those of the formula's operands, the normalised values and the result."""
    alone = row_statistics(shape, dtypes[-2], epsilon, centred)
    assert isinstance(alone.kernel, RowStatistics)
    tensors = dict(zip((*formula.operands, "x", "out"), dtypes, strict=True))
    return replace(alone, kernel=RowNorm(alone.kernel, formula), dtypes=tensors, shape=tuple(shape))


def group_norm(
    formula: Formula, shape: Sequence[int], dtypes: Sequence[str], groups: int, epsilon: float
) -> Launch:
    """As `row_norm`, with the gain and the bias after the normalised values."""
    batch, rows, columns = shape
    kernel = GroupNorm(epsilon, formula, vector_width(columns // groups))
    vectors = columns // groups // kernel.width
    sizes = dict(rows=rows, groups=groups, vectors=vectors, lines=kernel.threads // vectors)
    tensors = dict(zip((*formula.operands, "x", "gain", "bias", "out"), dtypes, strict=True))
    return Launch(kernel, tensors, tuple(shape), sizes, batch * groups)
