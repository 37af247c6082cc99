"""Host functions that time a trial where it runs.

An RPC server has only TVM, whose time evaluator warms the caches first and cannot launch our GPU
kernels. So a trial's library has a `timed_<symbol>` for each kernel, which returns its seconds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import tirx as ir

from ..tir import native
from ..tir.builder import Expr, let

PREFIX = native.PREFIX
CLOCK_MONOTONIC = 1


def now() -> Expr:
    time = native.words(2)
    native.call("clock_gettime", CLOCK_MONOTONIC, native.address_of(time))
    return let(tirx.Cast("float64", time[0] * 10**9 + time[1]) * tirx.const(1e-9, "float64"))


def fail() -> None:
    """Return at once, with the error that TVM was last given."""
    ir.evaluate(tirx.tvm_throw_last_error())


@dataclass(frozen=True)
class Frame:
    """What TVM passes to a packed function. All but `count` are addresses."""

    handle: Expr
    arguments: Expr
    count: Expr
    result: Expr

    def give(self, seconds: Expr) -> None:
        native.give(self.result, native.FLOAT, tirx.reinterpret("int64", seconds))


@contextlib.contextmanager
def timed(library: native.Library, symbol: str) -> Iterator[Frame]:
    with library.function(f"{PREFIX}timed_{symbol}", native.PACKED) as values:
        yield Frame(*values)
