"""A small vocabulary for one GPU thread, over TVM's IRBuilder and its PTX instructions.

Whatever its dtype in memory, a value is fp32 once it is loaded. Indices are 32-bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from tvm import tirx
from tvm.backend.cuda.ptx import PTXNamespace
from tvm.script.ir_builder import tirx as ir

from ...tir.builder import Expr, Tensor, let

WARP = 32
BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
# The plan aligns each row of an operand to this many values, or to what divides its width.
VECTOR = 8

_PTX = PTXNamespace()


def vector_width(columns: int, limit: int = VECTOR) -> int:
    return math.gcd(columns, limit)


def ptx(instruction: str, *operands: Expr, where: Expr | None = None) -> None:
    ir.evaluate(_PTX[instruction](*operands, **({} if where is None else {"pred": where})))


def real(value: Expr) -> Expr:
    if isinstance(value, int | float):
        return tirx.const(float(value), "float32")
    return tirx.Cast("float32", value)


def word(value: int) -> Expr:
    return tirx.const(value, "uint32")


def as_real(bits: Expr) -> Expr:
    return let(tirx.reinterpret("float32", bits))


def as_word(value: Expr) -> Expr:
    # TVM's C takes the value's address, which a constant does not have.
    return let(tirx.reinterpret("uint32", let(value)))


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient and remainder of non-negative integers."""
    quotient = let(tirx.truncdiv(a, b))
    return quotient, let(a - quotient * b)


def loop(start: Expr, stop: Expr, step: Expr = 1, unroll: int = 1) -> Any:
    hint = {"pragma_unroll": unroll} if unroll > 1 else {"disable_unroll": True}
    return ir.serial(start, stop, step=step, annotations=hint)


def unrolled(count: int) -> Any:
    return ir.unroll(0, count)


class Registers:
    """An array that stays in registers as long as every index is constant after unrolling."""

    def __init__(self, count: int, dtype: str = "float32", fill: float | None = None) -> None:
        self._buffer = ir.alloc_buffer((count,), dtype, scope="local")
        if fill is not None:
            with unrolled(count) as i:
                self[i] = tirx.const(fill, dtype)

    def __getitem__(self, index: Expr) -> Expr:
        return self._buffer[index]

    def __setitem__(self, index: Expr, value: Expr) -> None:
        ir.buffer_store(self._buffer, value, [index])

    def run(self, first: Expr, count: int) -> list[Expr]:
        return [self[first + i] for i in range(count)]


def results(instruction: str, count: int, dtype: str, *operands: Expr) -> list[Expr]:
    cells = Registers(count, dtype).run(0, count)
    ptx(instruction, *cells, *operands)
    return cells


def result(instruction: str, dtype: str, *operands: Expr) -> Expr:
    return results(instruction, 1, dtype, *operands)[0]


def exp2(x: Expr) -> Expr:
    return result("ex2.approx.ftz.f32", "float32", x)


def reciprocal(x: Expr) -> Expr:
    return result("rcp.approx.ftz.f32", "float32", x)


def pair(dtype: str, low: Expr, high: Expr) -> Expr:
    """Round two values to a 16-bit dtype, in one word."""
    return result(f"cvt.rn.{'f16' if dtype == 'float16' else 'bf16'}x2.f32", "uint32", high, low)


def _narrowed(dtype: str, value: Expr) -> Expr:
    """The same rounding for GPUs that convert one fp16 value at a time, and no bf16."""
    if dtype == "float16":
        return tirx.Cast("uint32", result("cvt.rn.f16.f32", "uint16", value))
    bits = as_word(value)
    to_even = (bits + word(0x7FFF) + (bits >> word(16) & word(1))) >> word(16)
    return tirx.Select((bits & word(0x7FFFFFFF)) > word(0x7F800000), word(0x7FFF), to_even)


def across_lanes(combine: Callable[[Expr, Expr], Expr], value: Expr, lanes: int = WARP) -> Expr:
    """Reduce over each run of `lanes` threads. The whole warp must get here."""
    value = let(value)
    while (lanes := lanes // 2) > 0:
        choice = word(lanes), word(WARP - 1), word(2**WARP - 1)
        other = result("shfl_sync.bfly.b32", "uint32", as_word(value), *choice)
        value = let(combine(value, as_real(other)))
    return value


def shared(count: int, dtype: str = "uint32") -> Any:
    return ir.alloc_buffer((count,), dtype, scope="shared")


def dynamic_shared(words: int) -> Any:
    """A kernel may have one such buffer. Its launch gives the size, which may pass 48 KiB."""
    return ir.alloc_buffer((words,), "uint32", scope="shared.dyn")


def barrier() -> None:
    ir.evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


def _vector(words: int) -> str:
    return f"v{words}.b32" if words > 1 else "b32"


@dataclass(frozen=True)
class Pointer:
    """A position in global memory. An access must be aligned to its own size, up to 16 bytes."""

    buffer: Any
    dtype: str
    offset: Expr
    rounds_pairs: bool = True  # Whether the GPU has the instruction behind `pair`.

    def __add__(self, offset: Expr) -> Pointer:
        return replace(self, offset=self.offset + offset)

    @property
    def address(self) -> Expr:
        return tirx.address_of(self.buffer[self.offset])

    def words(self, count: int) -> list[Expr]:
        if count > 4:
            return self.words(4) + (self + 16 // BYTES[self.dtype]).words(count - 4)
        return results(f"ld.global.nc.{_vector(count)}", count, "uint32", self.address)

    def load(self, count: int = 1) -> list[Expr]:
        if self.dtype == "float32":
            return [as_real(bits) for bits in self.words(count)]
        if count == 1:
            return [self._widen(result("ld.global.nc.b16", "uint16", self.address))]
        parts = (bits >> word(shift) for bits in self.words(count // 2) for shift in (0, 16))
        return [self._widen(tirx.Cast("uint16", part)) for part in parts]

    def store(self, values: Sequence[Expr], where: Expr | None = None) -> None:
        if self.dtype == "float32":
            words = [as_word(value) for value in values]
        elif len(values) > 1:
            words = [self._pair(*values[at : at + 2]) for at in range(0, len(values), 2)]
        else:
            half = tirx.Cast("uint16", self._pair(values[0], values[0]))
            ptx("st.global.b16", self.address, half, where=where)
            return
        for at in range(0, len(words), 4):
            some, target = words[at : at + 4], self + at * 4 // BYTES[self.dtype]
            ptx(f"st.global.{_vector(len(some))}", target.address, *some, where=where)

    def _pair(self, low: Expr, high: Expr) -> Expr:
        if self.rounds_pairs:
            return pair(self.dtype, low, high)
        return let(_narrowed(self.dtype, low) | _narrowed(self.dtype, high) << word(16))

    def _widen(self, half: Expr) -> Expr:
        if self.dtype == "bfloat16":
            return as_real(tirx.Cast("uint32", half) << word(16))
        return result("cvt.f32.f16", "float32", half)


@dataclass(frozen=True)
class Thread:
    """A kernel's arguments, and where one thread stands in its grid of blocks."""

    tensors: dict[str, Tensor[Pointer]]
    sizes: SimpleNamespace
    block: Expr
    number: Expr
    count: int
    scratch: Pointer | None  # Words through which its blocks pass values, if it asks for any.

    @property
    def in_grid(self) -> Expr:
        return self.block * self.count + self.number

    @property
    def warp(self) -> Expr:
        return self.number // WARP

    @property
    def lane(self) -> Expr:
        return self.number % WARP
