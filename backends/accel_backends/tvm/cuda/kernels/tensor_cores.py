"""A warp's matrix product, and the copies through shared memory that feed it.

One instruction adds a 16 x 8-word matrix times an 8-word x 8 one to 16 x 8 sums in fp32. A word
holds two 16-bit values or one fp32 value, so one layout serves every arithmetic. With
g = lane // 4 and t = lane % 4, a thread holds

    left:  (row g, word t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
    right: (column g, word t), (g, t + 4)
    sums:  (row g, column 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)

"tf32" has fp16's precision and fp32's range. "fp32" splits each operand into two tf32 terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tvm import tirx

from ...tir.builder import Expr, let
from .thread import Pointer, Registers, as_real, ptx, real, result, results, word

Arithmetic = Literal["fp16", "bf16", "tf32", "fp32"]

HALVES: dict[Arithmetic, str] = {"fp16": "float16", "bf16": "bfloat16"}
OPERAND_DTYPE: dict[Arithmetic, str] = {**HALVES, "tf32": "float32", "fp32": "float32"}
VALUES_PER_WORD: dict[Arithmetic, int] = {"fp16": 2, "bf16": 2, "tf32": 1, "fp32": 1}
# Words in one asynchronous copy, and in one row of a matrix that `load_matrices` reads.
CHUNK = 4

_MMA = {
    "fp16": "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
    "bf16": "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",
    "tf32": "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
}


@dataclass(frozen=True)
class Fragment:
    """A thread's words of an operand and, in "fp32", what rounding them left over."""

    words: list[Expr]
    rest: list[Expr]

    @classmethod
    def of(cls, arithmetic: Arithmetic, words: Sequence[Expr]) -> "Fragment":
        def rounded(value: Expr) -> Expr:
            return result("cvt.rna.tf32.f32", "uint32", value)

        if arithmetic in HALVES:
            return cls(list(words), [])
        values = [as_real(bits) for bits in words]
        high = [rounded(value) for value in values]
        if arithmetic == "tf32":
            return cls(high, [])
        return cls(high, [rounded(v - as_real(h)) for v, h in zip(values, high, strict=True)])


def accumulate(
    arithmetic: Arithmetic, sums: Registers, tile: int, left: Fragment, right: Fragment
) -> None:
    cells = sums.run(4 * tile, 4)
    if arithmetic != "fp32":
        ptx(_MMA[arithmetic], *cells, *left.words, *right.words, *cells)
        return
    part = [real(0)] * 4
    for a, b in ((left.rest, right.words), (left.words, right.rest), (left.words, right.words)):
        part = results(_MMA["tf32"], 4, "float32", *a, *b, *part)
    # Tensor cores truncate as they add, which would bias a long sum.
    for i, value in enumerate(part):
        sums[4 * tile + i] += value


def load_matrices(memory: Any, at: Expr, transposed: bool = False) -> list[Expr]:
    """Read 16 rows of two chunks. Each lane names chunk lane // 16 of row lane % 16."""
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return results(instruction, 4, "uint32", tirx.address_of(memory[at]))


def right_halves(arithmetic: Arithmetic, words: Sequence[Expr]) -> list[Fragment]:
    """Take 16 rows from `load_matrices` as the columns of two right operands."""
    return [Fragment.of(arithmetic, words[half::2]) for half in range(2)]


def start_copy(memory: Any, at: Expr, source: Pointer, inside: Expr) -> None:
    """Begin to fill a chunk of shared memory: from `source` if `inside`, and else with zeros."""
    inside = let(inside)
    safe = replace(source, offset=tirx.Select(inside, source.offset, 0))
    size = tirx.Select(inside, word(4 * CHUNK), word(0))
    ptx("cp.async.cg.shared.global", tirx.address_of(memory[at]), safe.address, 4 * CHUNK, size)


def close_group() -> None:
    ptx("cp.async.commit_group")


def await_copies(open_groups: int = 0) -> None:
    """Wait for all but the newest groups of this thread's copies."""
    ptx("cp.async.wait_group", open_groups)
