"""A formula on its own, where no heavier kernel can take it in."""

from dataclasses import dataclass

from ...tir.builder import loop
from ..isa import InstructionSet
from .formula import Formula
from .launch import Launch
from .thread import Worker, divide


@dataclass(frozen=True)
class Pointwise:
    formula: Formula
    ragged: bool

    def emit(self, worker: Worker) -> None:
        n = worker.sizes
        with loop(*worker.share(n.batch * n.rows)) as task:
            batch, row = divide(task, n.rows)
            evaluate = self.formula.on_row(worker, batch, row)
            out = worker.tensors["out"].row(batch, row)
            with worker.columns(0, n.columns, self.ragged) as (column, mask):
                (out + column).store(evaluate(column, mask), mask)


def pointwise(isa: InstructionSet, formula: Formula, shape: tuple[int, int, int]) -> Launch:
    batch, rows, columns = shape
    kernel = Pointwise(formula, columns % isa.lanes != 0)
    return Launch(kernel, formula.operands, shape, dict(batch=batch, rows=rows, columns=columns))
