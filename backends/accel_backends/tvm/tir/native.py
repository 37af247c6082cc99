"""Plain host functions in TensorIR, which may call the C library and each other by name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as ir
from tvm.tirx import transform

from .builder import Expr, let

ANY_X86 = {"kind": "llvm", "mtriple": "x86_64-unknown-linux-gnu", "mcpu": "x86-64"}
# TVM's calling convention: a value is two words, which are its type and its contents.
PREFIX, INTEGER, FLOAT = "__tvm_ffi_", 1, 3
PACKED = {"handle": "int64", "arguments": "int64", "count": "int32", "result": "int64"}
# TensorIR cannot take a function's address.
_ADDRESS = """
declare i32 @{0}()
define i64 @address_of_{0}() {{ ret i64 ptrtoint (ptr @{0} to i64) }}
"""


def call(name: str, *args: Expr) -> Expr:
    return let(tirx.call_extern("int32", name, *args))


def words(count: int) -> Any:
    return ir.alloc_buffer((count,), "int64", scope="local")


def pointer(name: str, dtype: str) -> tirx.Var:
    return tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))


def memory_at(address: Expr, count: int, dtype: str = "int64") -> Any:
    variable = pointer("pointer", dtype)
    start = ir.Bind(tirx.reinterpret(variable.ty, address), var=variable)
    return ir.decl_buffer((count,), dtype, data=start, align=1)


def address_of(memory: Any, at: Expr = 0) -> Expr:
    return tirx.reinterpret("int64", tirx.address_of(memory[at]))


def give(result: Expr, kind: int, bits: Expr) -> None:
    """Set the result of a function that has TVM's calling convention."""
    value = memory_at(result, 2)
    ir.buffer_store(value, tirx.const(kind, "int64"), [0])
    ir.buffer_store(value, bits, [1])


def lower(
    functions: Mapping[str, tirx.PrimFunc], target: tvm.target.Target, *passes: Any
) -> tvm.runtime.Module:
    """Generate code. Our functions are already scheduled, so they skip most of TVM's lowering."""
    module = tvm.IRModule(functions)
    first = transform.BindTarget(target), transform.FlattenBuffer()
    for run in (*first, *passes, transform.LowerIntrin()):
        module = run(module)
    return tvm.get_global_func(f"target.build.{target.kind.name}")(module, target)


class Library:
    """Functions that become one object file."""

    def __init__(self, target: tvm.target.Target | None = None) -> None:
        self._target = target or tvm.target.Target(ANY_X86)
        self._functions: dict[str, tirx.PrimFunc] = {}

    @contextlib.contextmanager
    def function(self, symbol: str, parameters: Mapping[str, str]) -> Iterator[list[Expr]]:
        """Emit its body within this. A type such as "float32*" is a pointer that has no alias."""
        with IRBuilder() as builder, ir.prim_func(s_tir=True):
            ir.func_attr({"global_symbol": symbol, "tirx.noalias": True})
            ir.func_ret(tvm.ir.PrimType("int32"))
            yield [
                ir.arg(name, pointer(name, kind[:-1]) if "*" in kind else tirx.Var(name, kind))
                for name, kind in parameters.items()
            ]
            ir.Return(tirx.const(0, "int32"))
        self._functions[symbol] = builder.get()

    def export_address(self, symbol: str) -> None:
        """Have `module[symbol]()` return a plain function's address, which the loader hides."""
        with (
            self.function(PREFIX + symbol, PACKED) as (*_, result),
            ir.attr(0, "pragma_import_llvm", _ADDRESS.format(symbol)),
        ):
            give(result, INTEGER, tirx.call_extern("int64", f"address_of_{symbol}"))

    def write(self, path: Path) -> Path:
        lower(self._functions, self._target).write_to_file(str(path), "o")
        return path
