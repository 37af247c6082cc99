"""A small vocabulary for one CPU thread: vectors, registers, pointers and its share of the work.

Every value is 32 bits wide. All sizes and strides arrive at run time, so one kernel serves every
layer of its kind in every model.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as ir

from ...tir.builder import Expr, Tensor, index, loop
from ..isa import InstructionSet

CACHE_LINE_WORDS = 16


def let(value: Expr) -> Expr:
    """Compute it here, once. TVM's time grows faster than its bindings, so vectors get none."""
    is_vector = not isinstance(value, int | float) and lanes_of(value) > 1
    return Register(value).value if is_vector else ir.Bind(value)


def least(a: Expr, b: Expr) -> Expr:
    return tirx.min(index(a), index(b))


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient and remainder of non-negative integers."""
    quotient = opaque(tirx.truncdiv(index(a), index(b)))
    return quotient, opaque(a - quotient * b)


def chunks(count: Expr, size: Expr) -> Expr:
    return opaque(tirx.truncdiv(index(count + size - 1), index(size)))


def lanes_of(value: Expr) -> int:
    return value.ty.dtype.lanes


def as_int(value: Expr, bits: int = 32) -> Expr:
    return tirx.reinterpret(f"int{bits}x{lanes_of(value) * 32 // bits}", value)


def as_float(value: Expr) -> Expr:
    return tirx.reinterpret(f"float32x{lanes_of(value) * value.ty.dtype.bits // 32}", value)


def _converted(dtype: str, value: Expr) -> Expr:
    if isinstance(value, int | float):
        return tirx.const(value, dtype)
    lanes = lanes_of(value)
    return tirx.Cast(f"{dtype}x{lanes}" if lanes > 1 else dtype, value)


def double(value: Expr) -> Expr:
    return _converted("float64", value)


def single(value: Expr) -> Expr:
    return _converted("float32", value)


def like(value: Expr, number: float) -> Expr:
    """A constant with the lanes and the dtype of a float `value`."""
    scalar, lanes = tirx.const(number, f"float{value.ty.dtype.bits}"), lanes_of(value)
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def intrinsic(dtype: str, name: str, *args: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, name, *args)


def across_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    while (half := lanes_of(vector) // 2) > 0:
        vector = let(vector)
        low, high = (tirx.Shuffle([vector], list(range(at, at + half))) for at in (0, half))
        vector = combine(low, high)
    return let(vector)


def lane_sum(vector: Expr) -> Expr:
    return across_lanes(operator.add, vector)


def lane_count(mask: Expr) -> Expr:
    """LLVM makes this a count of bits, on the scalar units."""
    return intrinsic("int32", "llvm.vector.reduce.add", _converted("int32", mask))


def lane_sums(vectors: Sequence[Expr]) -> Expr:
    """Sum each of as many vectors as there are lanes, into one vector."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = [vectors[at : at + 2] for at in range(0, len(vectors), 2)]
        even, odd = (list(range(start, 2 * lanes, 2)) for start in (0, 1))
        vectors = [let(tirx.Shuffle(pair, even) + tirx.Shuffle(pair, odd)) for pair in pairs]
    return vectors[0]


def transposed(vectors: Sequence[Expr]) -> list[Expr]:
    """As many vectors as there are lanes. Each round swaps the corners of smaller squares."""
    vectors, lanes = [let(vector) for vector in vectors], len(vectors)
    half = lanes
    while half := half // 2:
        low = [at + (lanes - half) * bool(at & half) for at in range(lanes)]
        for i in (i for i in range(lanes) if not i & half):
            pair = [vectors[i], vectors[i + half]]
            vectors[i] = let(tirx.Shuffle(pair, low))
            vectors[i + half] = let(tirx.Shuffle(pair, [at + half for at in low]))
    return vectors


class Register:
    """A variable. Each has a buffer of its own, or LLVM would store every update to memory."""

    def __init__(self, initial: Expr) -> None:
        dtype = str(initial.ty.dtype)
        assert not dtype.startswith("boolx"), "TVM reads a vector of booleans back wrongly."
        self._cell = ir.alloc_buffer((1,), dtype)
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._cell[0]

    @value.setter
    def value(self, value: Expr) -> None:
        ir.buffer_store(self._cell, value, [0])


def opaque(value: Expr) -> Expr:
    """TVM takes seconds to reason about long chains of indices, which LLVM does again anyway."""
    return Register(value).value


@dataclass(frozen=True)
class Pointer:
    """A position in a buffer. A `mask` limits an access to the lanes inside a row."""

    buffer: Any
    offset: Expr
    lanes: int

    def __add__(self, offset: Expr) -> Pointer:
        return Pointer(self.buffer, self.offset + offset, self.lanes)

    def fixed(self) -> Pointer:
        """The same position, worked out here and not again at each use."""
        return Pointer(self.buffer, opaque(self.offset), self.lanes)

    def take(self, cursor: Register, count: Expr) -> Pointer:
        """The position in this buffer that `cursor` holds, which then moves on by `count`."""
        taken = Pointer(self.buffer, let(cursor.value), self.lanes)
        cursor.value = taken.offset + count
        return taken

    def offset_in(self, other: Pointer) -> Expr:
        """This position as an offset in another's buffer, which is good only for fetching."""
        here, there = (
            tirx.reinterpret("int64", tirx.address_of(x.buffer[0])) for x in (self, other)
        )
        return ((here - there) >> index(2)) + self.offset

    def scalar(self) -> Expr:
        return self.buffer[self.offset]

    def splat(self) -> Expr:
        return tirx.Broadcast(self.scalar(), self.lanes)

    def load(self, mask: Expr | None = None) -> Expr:
        if mask is None:
            return self.buffer[tirx.Ramp(self.offset, index(1), self.lanes)]
        zeros = tirx.Broadcast(tirx.const(0, "float32"), self.lanes)
        return let(self._call(f"float32x{self.lanes}", "llvm.masked.load", None, mask, zeros))

    def store(self, value: Expr, mask: Expr | None = None) -> None:
        lanes = lanes_of(value)
        if mask is None:
            at = tirx.Ramp(self.offset, index(1), lanes) if lanes > 1 else self.offset
            ir.buffer_store(self.buffer, value, [at])
        else:
            ir.evaluate(self._call("void", "llvm.masked.store", value, None, mask))

    def prefetch(self, level: int = 2) -> None:
        """Start fetching into the first- or second-level cache. Any address is safe."""
        ir.evaluate(self._call("void", "llvm.prefetch", None, 0, 4 - level, 1))

    def prefetch_run(self, words: int) -> None:
        """Start fetching every cache line that so many words touch."""
        for at in (*range(0, words, CACHE_LINE_WORDS), words - 1):
            (self + at).prefetch()

    def _call(self, dtype: str, name: str, *args: Expr | None) -> Expr:
        """Call an intrinsic with this address in the place of None."""
        address = tirx.address_of(self.scalar())
        return tirx.call_llvm_intrin(dtype, name, *(address if a is None else a for a in args))


@dataclass(frozen=True)
class Worker:
    """One thread's part in a kernel: the arguments, its scratch memory and its share of tasks."""

    isa: InstructionSet
    tensors: dict[str, Tensor[Pointer]]
    sizes: SimpleNamespace
    scratch: dict[str, Pointer]
    number: Expr
    count: Expr
    counters: Pointer | None = None  # For `claims`.

    def share(self, tasks: Expr) -> tuple[Expr, Expr]:
        """This thread's run of tasks, as a start and a stop."""
        start, stop = (divide(tasks * (self.number + i), self.count)[0] for i in (0, 1))
        return start, stop

    def splat(self, value: Expr, dtype: str = "float32") -> Expr:
        scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
        return tirx.Broadcast(scalar, self.isa.lanes)

    @contextmanager
    def columns(self, start: Expr, stop: Expr, ragged: bool) -> Iterator[tuple[Expr, Expr | None]]:
        """Loop over columns a vector at a time, with a mask if the last may be partial."""
        with loop(start, stop, self.isa.lanes) as column:
            yield column, self.first_lanes(stop - column) if ragged else None

    def first_lanes(self, count: Expr) -> Expr | None:
        """A mask of so many lanes, or None where that is known to be all of them."""
        if isinstance(count, int) and count >= self.isa.lanes:
            return None
        left = let(tirx.Cast("int32", least(count, self.isa.lanes)))
        return tirx.Ramp(tirx.const(0), tirx.const(1), self.isa.lanes) < self.splat(left)

    def keep(self, mask: Expr | None, vector: Expr) -> Expr:
        """Zero the lanes outside `mask`."""
        return vector if mask is None else tirx.Select(mask, vector, self.splat(0.0))

    def mix(self, weights: Sequence[float], vectors: Sequence[Expr]) -> Expr:
        """A linear combination, in one instruction for each weight after the first 1."""
        terms = [(float(w), v) for w, v in zip(weights, vectors, strict=True) if w != 0]
        (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total * weight
        for weight, vector in rest:
            total = vector * weight + total
        return let(total)
