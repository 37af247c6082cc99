"""Reads weights in the formats that checkpoints have, a block of values at a time.

GGUF's formats are rounded to fp16 wherever diffusers' decoders round, so the bits are the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ...tir import native
from ...tir.builder import Expr, index
from .thread import CACHE_LINE_WORDS, Pointer, Worker, as_float, let, single


@dataclass(frozen=True)
class Block:
    """The block at `address`, which starts at value number `first` of the weights' `row`."""

    worker: Worker
    address: Expr
    row: Expr
    first: Expr

    def vector(self, at: int, dtype: str) -> Expr:
        """From `at` bytes into the block."""
        lanes = self.worker.isa.lanes
        memory = native.memory_at(self.address + at, lanes, dtype)
        return let(memory[tirx.Ramp(index(0), index(1), lanes)])

    def integers(self, at: int, dtype: str = "uint8") -> Expr:
        return tirx.Cast(f"int32x{self.worker.isa.lanes}", self.vector(at, dtype))

    def integer(self, at: int, dtype: str = "uint8") -> Expr:
        return let(tirx.Cast("int32", native.memory_at(self.address + at, 1, dtype)[0]))

    def half(self, at: int) -> Expr:
        return single(self.worker.splat(let(native.memory_at(self.address + at, 1, "float16")[0])))

    def prefetch(self, at: int, count: int) -> None:
        words = native.memory_at(self.address + at, count, "float32")
        for line in range(0, count, 4 * CACHE_LINE_WORDS):
            Pointer(words, index(line // 4), 1).prefetch(level=1)

    def constant(self, value: int) -> Expr:
        return self.worker.splat(value, "int32")

    def bits(self, at: int, shift: int, count: int) -> Expr:
        """So many bits of each byte."""
        return (self.integers(at) >> self.constant(shift)) & self.constant(2**count - 1)

    def rounded(self, value: Expr) -> Expr:
        return single(tirx.Cast(f"float16x{self.worker.isa.lanes}", value))

    def from_half_bits(self, bits: Expr) -> Expr:
        lanes = self.worker.isa.lanes
        return single(tirx.reinterpret(f"float16x{lanes}", tirx.Cast(f"uint16x{lanes}", bits)))

    def times(self, factor: Expr, integer: Expr) -> Expr:
        return self.rounded(factor * self.worker.splat(single(integer)))


def _q4_0(block: Block, at: int) -> Expr:
    values = block.bits(2 + at % 16, 4 * (at // 16), 4) - block.constant(8)
    return block.rounded(block.half(0) * single(values))


def _q8_0(block: Block, at: int) -> Expr:
    return block.rounded(block.half(0) * single(block.integers(2 + at, "int8")))


def _with_scale_and_minimum(block: Block, at: int, values: Expr) -> Expr:
    """Twelve bytes hold six bits of each, for eight groups of 32 values."""
    group = at // 32
    scale, minimum = (block.integer(start + group % 4) for start in (4, 8))
    if group < 4:
        scale, minimum = scale & 63, minimum & 63
    else:
        low = block.integer(8 + group)
        scale, minimum = (low & 15) | (scale >> 6 << 4), (low >> 4) | (minimum >> 6 << 4)
    scaled = block.rounded(block.times(block.half(0), scale) * single(values))
    return block.rounded(scaled - block.times(block.half(2), minimum))


def _nibbles(block: Block, start: int, at: int) -> Expr:
    return block.bits(start + at // 64 * 32 + at % 32, 4 * (at // 32 % 2), 4)


def _q4_k(block: Block, at: int) -> Expr:
    return _with_scale_and_minimum(block, at, _nibbles(block, 16, at))


def _q5_k(block: Block, at: int) -> Expr:
    high = block.bits(16 + at % 32, at // 32, 1) << block.constant(4)
    return _with_scale_and_minimum(block, at, _nibbles(block, 48, at) | high)


def _q6_k(block: Block, at: int) -> Expr:
    low = block.bits(at // 128 * 64 + at % 64, 4 * (at // 64 % 2), 4)
    high = block.bits(128 + at // 128 * 32 + at % 32, 2 * (at // 32 % 4), 2)
    values = (low | (high << block.constant(4))) - block.constant(32)
    scale = block.times(block.half(208), block.integer(192 + at // 16, "int8"))
    return block.rounded(scale * single(values))


def _int8(block: Block, at: int) -> Expr:
    n = block.worker.sizes
    place = 4 * (block.row * n.groups + (block.first >> n.group_bits))
    scale, zero = (
        block.worker.splat(let(native.memory_at(start + place, 1, "float32")[0]))
        for start in (n.scales, n.zeros)
    )
    return (single(block.integers(at, "int8")) - zero) * scale


def _e4m3(block: Block, at: int) -> Expr:
    """Its bits, moved into an fp16, stand for 1/256 of its value."""
    size, splat = let(block.bits(at, 0, 7)), block.worker.splat
    bits = (size << block.constant(7)) | (block.bits(at, 7, 1) << block.constant(15))
    value = block.from_half_bits(bits) * splat(256.0)
    return tirx.Select(size == block.constant(127), splat(math.nan), value)


def _e5m2(block: Block, at: int) -> Expr:
    return block.from_half_bits(block.integers(at) << block.constant(8))


def _bfloat16(block: Block, at: int) -> Expr:
    return as_float(block.integers(2 * at, "uint16") << block.constant(16))


def _float32(block: Block, at: int) -> Expr:
    """Only this format's rows may end within a block."""
    n, weights = block.worker.sizes, block.worker.tensors["weights"]
    mask = block.worker.first_lanes(n.channels * n.taps - block.first - at)
    return (weights.start + block.row * weights.row_stride + block.first + at).load(mask)


# For each of `BLOCKS`: the vector of values from a position on.
DECODERS: dict[str, Callable[[Block, int], Expr]] = {
    "float32": _float32,
    "bfloat16": _bfloat16,
    "float16": lambda block, at: single(block.vector(2 * at, "float16")),
    "float8_e4m3fn": _e4m3,
    "float8_e5m2": _e5m2,
    "int8": _int8,
    "Q4_0": _q4_0,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
