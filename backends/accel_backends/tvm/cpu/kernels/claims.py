"""Lets a thread that has done its share of the tasks help the next thread with what is left.

Cores seldom keep the same pace: one shares its cache, meets an interrupt or is of a slower kind.
Each share has a counter, from which its owner and its helper claim tasks. The second of them to
leave sets it to zero again, for the next call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx
from tvm.script.ir_builder import tirx as ir

from ...tir.builder import Expr, index, loop, when
from .thread import Pointer, Register, Worker, divide, least, let

# More threads than this keep to their own shares.
COUNTERS = 32
# Added to a counter by a thread that leaves it.
_LEFT = 2**40
# TensorIR has atomic operations only for GPUs.
_FETCH_ADD = """
define linkonce_odr i64 @accel_fetch_add(ptr %counter, i64 %amount) {
  %before = atomicrmw add ptr %counter, i64 %amount monotonic
  ret i64 %before
}
"""


def _fetch_add(counter: Pointer, amount: Expr) -> Expr:
    address = tirx.address_of(counter.scalar())
    return let(tirx.call_extern("int64", "accel_fetch_add", address, index(amount)))


@contextmanager
def claimed(worker: Worker, tasks: Expr, at_once: Expr = 1) -> Iterator[tuple[Expr, Expr]]:
    """Loop over the runs of tasks that fall to this thread, each as a start and a stop."""
    if (counters := worker.counters) is None:
        yield worker.share(tasks)
        return
    helps = let(tirx.all(worker.count > 1, worker.count <= COUNTERS))
    with (
        ir.attr(0, "pragma_import_llvm", _FETCH_ADD),
        loop(tirx.Select(helps, index(2), index(1))) as turn,
    ):
        _, owner = divide(worker.number + turn, worker.count)
        first, last = replace(worker, number=owner).share(tasks)
        counter, start = counters + owner, Register(first)
        size = let(tirx.Select(helps, index(at_once), last - first))

        def claim(amount: Expr) -> None:
            start.value = first + (_fetch_add(counter, amount) & index(_LEFT - 1))

        with when(turn > 0):  # Starting on another's share costs more than a last run would save.
            claim(0)
            start.value = tirx.Select(start.value + size < last, start.value, last)
        with when(tirx.all(helps, start.value < last)):
            claim(size)
        with ir.While(start.value < last):
            yield let(start.value), let(least(start.value + size, last))
            start.value = last
            with when(helps):
                claim(size)
        with when(helps), when(_fetch_add(counter, _LEFT) >= index(_LEFT)):
            counter.store(index(0))
