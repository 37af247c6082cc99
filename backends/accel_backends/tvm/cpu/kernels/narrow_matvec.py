"""`matvec` on weights of 4 or 8 bits, which become int16 in registers.

Such a weight is q * scale + offset, with a scale and an offset for each group of a column. In units
of the column's step that is round(q * m / 2**(bits - 1)) + c, for two int16 numbers m and c.

A panel starts with its row of steps, where an int16 panel ends with it. Each group is then half a
row of m, half a row of c unless the layer has no offsets, and rows of q. Each half of such a word
has 16 / bits values, the first at its top, and the halves take turns. The kernel also reads int16
panels, since a build serves weights in any format.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ...tir.builder import Expr, index, let, loop, when
from .fetcher import Stream
from .launch import Launch
from .matvec import MatVec, fetch_ahead
from .product import Product, Sums
from .thread import Pointer, Register, Worker, as_float, as_int, intrinsic, lanes_of

# The first sizes, which the runtime sets. `group_rows` counts a group's rows of q.
FORM = {"bits": 16, "groups": 0, "group_rows": 0, "has_offsets": 0}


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
        n, width, per_half = self.worker.sizes, self.worker.isa.panel, 16 // self.bits
        sums = [[Register(vector) for vector in self._first_sums(panel, words)] for _ in rows]
        cursor = Register(panel.offset + (words + 1) * width)
        with loop(n.groups) as group:
            first = let(group * n.group_rows * per_half)
            factors = [_each_twice(vector) for vector in self._numbers(cursor, panel)]
            with when(n.has_offsets != 0):
                offsets = self._numbers(cursor, panel)
                self._add_offsets(sums, [row + first for row in rows], offsets)
            with loop(n.group_rows) as row:
                stored = panel.take(cursor, width)
                fetch_ahead(stored, width)
                vectors = self._vectors(stored, index(0))
                for field in range(per_half):
                    pairs = zip(vectors, factors, strict=True)
                    right = [self._widened(vector, field, factor) for vector, factor in pairs]
                    self._add(sums, [x + first + row * per_half + field for x in rows], right)
        return self._as_floats(sums)

    def _numbers(self, cursor: Register, panel: Pointer) -> list[Expr]:
        """The next half row, as an int16 for each column."""
        width, lanes = self.worker.isa.panel // 2, self.worker.isa.lanes // 2
        start = replace(panel.take(cursor, width), lanes=lanes)
        fetch_ahead(start, width)
        return [let(as_int((start + at).load(), 16)) for at in range(0, width, lanes)]

    def _add_offsets(self, sums: Sums, rows: Sequence[Pointer], offsets: Sequence[Expr]) -> None:
        """Add c times the sum of a group's inputs. Sums may wrap round, and still end in range."""
        lanes, per_half = self.worker.isa.lanes, 16 // self.bits
        inputs = [Register(self.worker.splat(0, "int32")) for _ in rows]
        with loop(self.worker.sizes.group_rows) as step:
            for field in range(per_half):
                for row, total in zip(rows, inputs, strict=True):
                    word = (row + step * per_half + field).splat()
                    total.value = self.add_halves(total.value, word)
        for totals, summed in zip(sums, inputs, strict=True):
            for total, offset in zip(totals, offsets, strict=True):
                terms = total.value, summed.value, tirx.Cast(f"int32x{lanes}", offset)
                before, left, right = (tirx.reinterpret(f"uint32x{lanes}", x) for x in terms)
                total.value = as_int(before + left * right)

    def _widened(self, words: Expr, field: int, factor: Expr) -> Expr:
        count = 2 * self.worker.isa.lanes
        shift, top = (
            tirx.Broadcast(tirx.const(value, "int16"), count)
            for value in (field * self.bits, -(2 ** (16 - self.bits)))
        )
        name = "avx512.pmul.hr.sw.512" if count == 32 else "avx2.pmul.hr.sw"
        q = (as_int(words, 16) << shift) & top
        return let(as_float(intrinsic(f"int16x{count}", f"llvm.x86.{name}", q, factor)))

    def _add(self, sums: Sums, rows: Sequence[Pointer], right: Sequence[Expr]) -> None:
        for row, totals in zip(rows, sums, strict=True):
            left = let(row.splat())
            for total, vector in zip(totals, right, strict=True):
                total.value = self._accumulate(total.value, left, vector)


def _each_twice(vector: Expr) -> Expr:
    return let(tirx.Shuffle([vector, vector], [at // 2 for at in range(2 * lanes_of(vector))]))


def narrowed(launch: Launch) -> Launch:
    """The same launch, which can also read narrow weights if it is an int16 `matvec`."""
    kernel = launch.kernel
    if type(kernel) is not MatVec or kernel.arithmetic != "int16":
        return launch
    return replace(launch, kernel=NarrowMatVec(**vars(kernel)), sizes=FORM | launch.sizes)
