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

# TVM's calling convention: a value is two words, which are its type and its contents.
PREFIX, FLOAT = "__tvm_ffi_", 3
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
        result = native.memory_at(self.result, 2)
        ir.buffer_store(result, tirx.const(FLOAT, "int64"), [0])
        ir.buffer_store(result, tirx.reinterpret("int64", seconds), [1])


@contextlib.contextmanager
def timed(library: native.Library, symbol: str) -> Iterator[Frame]:
    parameters = {"handle": "int64", "arguments": "int64", "count": "int32", "result": "int64"}
    with library.function(f"{PREFIX}timed_{symbol}", parameters) as values:
        yield Frame(*values)
