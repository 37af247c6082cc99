"""Host functions in TensorIR that call the C library and time a trial where it runs.

An RPC server has only TVM, whose time evaluator warms the caches first and cannot launch our GPU
kernels. So a trial's library has a `timed_<symbol>` for each kernel, which returns its seconds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as ir
from tvm.tirx import transform

from ..kernels.builder import Expr, let

# TVM's calling convention: a value is two words, which are its type and its contents.
PREFIX, FLOAT = "__tvm_ffi_", 3
CLOCK_MONOTONIC = 1
_TARGET = {"kind": "llvm", "mtriple": "x86_64-unknown-linux-gnu", "mcpu": "x86-64"}


def call(name: str, *args: Expr) -> Expr:
    return let(tirx.call_extern("int32", name, *args))


def words(count: int) -> Any:
    return ir.alloc_buffer((count,), "int64", scope="local")


def memory_at(address: Expr, count: int, dtype: str = "int64") -> Any:
    kind = tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")
    pointer = ir.Bind(tirx.reinterpret(kind, address), var=tirx.Var("pointer", kind))
    return ir.decl_buffer((count,), dtype, data=pointer, align=1)


def address_of(memory: Any, at: Expr = 0) -> Expr:
    return tirx.reinterpret("int64", tirx.address_of(memory[at]))


def now() -> Expr:
    time = words(2)
    call("clock_gettime", CLOCK_MONOTONIC, address_of(time))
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
        result = memory_at(self.result, 2)
        ir.buffer_store(result, tirx.const(FLOAT, "int64"), [0])
        ir.buffer_store(result, tirx.reinterpret("int64", seconds), [1])


class Library:
    """Functions that become one object file."""

    def __init__(self) -> None:
        self._functions: dict[str, tirx.PrimFunc] = {}

    @contextlib.contextmanager
    def function(self, symbol: str, parameters: Mapping[str, str]) -> Iterator[list[Expr]]:
        """Emit its body within this. It returns 0 unless that calls `fail`."""
        with IRBuilder() as builder, ir.prim_func(s_tir=True):
            ir.func_attr({"global_symbol": symbol})
            ir.func_ret(tvm.ir.PrimType("int32"))
            yield [ir.arg(name, tirx.Var(name, dtype)) for name, dtype in parameters.items()]
            ir.Return(tirx.const(0, "int32"))
        self._functions[symbol] = builder.get()

    @contextlib.contextmanager
    def timed(self, symbol: str) -> Iterator[Frame]:
        parameters = {"handle": "int64", "arguments": "int64", "count": "int32", "result": "int64"}
        with self.function(f"{PREFIX}timed_{symbol}", parameters) as values:
            yield Frame(*values)

    def write(self, path: Path) -> Path:
        target, module = tvm.target.Target(_TARGET), tvm.IRModule(self._functions)
        for lower in (
            transform.BindTarget(target),
            transform.FlattenBuffer(),
            transform.LowerIntrin(),
        ):
            module = lower(module)
        tvm.get_global_func("target.build.llvm")(module, target).write_to_file(str(path), "o")
        return path
