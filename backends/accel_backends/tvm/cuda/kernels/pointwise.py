"""A formula on its own: a normalisation with its activation, or whatever no layer took in."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ...runtime.layout import ceil_div
from ...tir.builder import let, when
from ...tir.formula import Formula
from .formula import evaluate
from .launch import Launch
from .thread import Thread, divide, real, vector_width


@dataclass(frozen=True)
class Pointwise:
    formula: Formula
    width: int
    padded: bool
    threads: int = 256

    def emit(self, thread: Thread) -> None:
        n = thread.sizes
        with when(thread.in_grid < n.items):
            line, vector = divide(thread.in_grid, n.vectors)
            batch, row = divide(line, n.rows)
            column = let(vector * self.width)
            source = let(tirx.min(column, n.columns - self.width)) if self.padded else column
            values = evaluate(self.formula, thread, (batch, row, source), self.width)
            if self.padded:
                values = [tirx.Select(column < n.columns, value, real(0)) for value in values]
            (thread.tensors["out"].row(batch, row) + column).store(values)


def pointwise(
    formula: Formula, shape: Sequence[int], dtypes: Sequence[str], zeros: int = 0
) -> Launch:
    """The last `zeros` columns of `shape` are padding. `dtypes` ends with the result's."""
    batch, rows, columns = shape
    kernel = Pointwise(formula, vector_width(columns - zeros), zeros > 0)
    vectors = columns // kernel.width
    sizes = dict(items=batch * rows * vectors, vectors=vectors, rows=rows, columns=columns - zeros)
    tensors = {f"{formula.name}{i}": dtype for i, dtype in enumerate(dtypes[:-1])}
    tensors["out"] = dtypes[-1]
    return Launch(kernel, tensors, tuple(shape), sizes, ceil_div(sizes["items"], kernel.threads))
