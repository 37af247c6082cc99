"""A small vocabulary over TVM's IRBuilder, to which each target's `kernels/thread.py` adds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tvm import tirx
from tvm.script.ir_builder import tirx as ir

Expr = Any  # a TensorIR expression, or a Python number that stands for one
Start = TypeVar("Start", bound=Any)  # a target's pointer

let = ir.Bind


def index(value: Expr) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def loop(start: Expr, stop: Expr | None = None, step: Expr = 1) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    return ir.serial(index(start), index(stop), step=index(step))


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with ir.If(condition), ir.Then():
        yield


@dataclass(frozen=True)
class Tensor(Generic[Start]):
    """A (batch, row, column) view with adjacent columns."""

    start: Start
    batch_stride: Expr
    row_stride: Expr

    def row(self, batch: Expr, row: Expr = 0) -> Start:
        return self.start + let(batch * self.batch_stride + row * self.row_stride)
