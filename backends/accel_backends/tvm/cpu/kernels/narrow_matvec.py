"""`matvec` on weights of 4 or 8 bits, which become int16 in registers.

Such a weight is q * scale + offset, with a scale and an offset for each group of a column. In units
of the column's step that is round(q * m / 2**(bits - 1)) + c, for two int16 numbers m and c.

A panel starts with its row of steps, where an int16 panel ends with it. Each group is then a row of
(m, c), and rows of q. Each half of such a word has 16 / bits values, the first at its top, and the
halves take turns. The kernel also reads int16 panels, since a build serves weights in any format.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ...tir.builder import Expr, index, let, loop, when
from .fetcher import Stream
from .launch import Launch
from .matvec import MatVec
from .product import Product, Sums
from .thread import Pointer, Register, Worker, as_float, as_int, intrinsic

# The first sizes, which the runtime sets. `group_rows` counts a group's rows of q.
FORM = {"bits": 16, "groups": 0, "group_rows": 0}
ROWS_AHEAD = 8


@dataclass(frozen=True)
class NarrowMatVec(MatVec):
    def _multiply(
        self,
        worker: Worker,
        product: Product,
        count: Expr,
        start: Expr,
        stop: Expr,
        streams: Sequence[Stream],
    ) -> None:
        for bits in (4, 8, 16):
            chosen = _NarrowProduct(worker, "int16", bits=bits) if bits < 16 else product
            with when(worker.sizes.bits == bits):
                super()._multiply(worker, chosen, count, start, stop, streams)


@dataclass(frozen=True)
class _NarrowProduct(Product):
    bits: int = 8

    def tile(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        words: Expr,
        word_stride: int = 1,
        prefetch: Callable[[Expr], None] = lambda word: None,
    ) -> list[list[Expr]]:
        n, per_half = self.worker.sizes, 16 // self.bits
        sums = [[Register(vector) for vector in self._first_sums(panel, words)] for _ in rows]
        with loop(n.groups) as group:
            first = let(words + 1 + group * (n.group_rows + 1))
            prefetch(first + ROWS_AHEAD)
            factors = [self._halves(vector) for vector in self._vectors(panel, first)]
            with loop(n.group_rows) as row:
                prefetch(first + 1 + row + ROWS_AHEAD)
                at, stored = let((group * n.group_rows + row) * per_half), first + 1 + row
                vectors = self._vectors(panel, stored)
                for field in range(per_half):
                    pairs = zip(vectors, factors, strict=True)
                    right = [self._widened(vector, field, *both) for vector, both in pairs]
                    self._add(sums, [x + at + index(field) for x in rows], right)
        return self._as_floats(sums)

    def _halves(self, words: Expr) -> tuple[Expr, Expr]:
        """The low half of each word in both its places, and then the high half."""
        halves, count = let(as_int(words, 16)), 2 * self.worker.isa.lanes
        low, high = ([at - at % 2 + half for at in range(count)] for half in (0, 1))
        return let(tirx.Shuffle([halves], low)), let(tirx.Shuffle([halves], high))

    def _widened(self, words: Expr, field: int, factor: Expr, offset: Expr) -> Expr:
        count = 2 * self.worker.isa.lanes
        shift, top = (
            tirx.Broadcast(tirx.const(value, "int16"), count)
            for value in (field * self.bits, -(2 ** (16 - self.bits)))
        )
        name = "avx512.pmul.hr.sw.512" if count == 32 else "avx2.pmul.hr.sw"
        q = (as_int(words, 16) << shift) & top
        return let(as_float(intrinsic(f"int16x{count}", f"llvm.x86.{name}", q, factor) + offset))

    def _add(self, sums: Sums, rows: Sequence[Pointer], right: Sequence[Expr]) -> None:
        for row, totals in zip(rows, sums, strict=True):
            left = let(row.splat())
            for total, vector in zip(totals, right, strict=True):
                total.value = self._accumulate(total.value, left, vector)


def narrowed(launch: Launch) -> Launch:
    """The same launch, which can also read narrow weights if it is an int16 `matvec`."""
    kernel = launch.kernel
    if type(kernel) is not MatVec or kernel.arithmetic != "int16":
        return launch
    return replace(launch, kernel=NarrowMatVec(**vars(kernel)), sizes=FORM | launch.sizes)
