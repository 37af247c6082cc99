"""`matvec` on weights of 4 or 8 bits, which become int16 in registers.

Such a weight is q * scale + offset, with a scale and an offset for each group of a column. The
products with q are summed exactly, and a group's sum is then scaled in fp32. In units of the
column's step the scale is m / 2**(bits - 1), for an int16 m, and the offset is an fp32 c.

A panel starts with its row of steps, where an int16 panel ends with it. Each group is then rows of
q, half a row of m and, unless the layer has no offsets, a row of c. Each half of a word of q has
16 / bits values, the first at its top, and the halves take turns. The kernel also reads int16
panels, since a build serves weights in any format.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ...tir.builder import Expr, index, loop, when
from .fetcher import Stream
from .launch import Launch
from .matvec import MatVec, fetch_ahead
from .product import Product, Sums
from .thread import Pointer, Register, Worker, as_float, as_int, let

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
        n, isa = self.worker.sizes, self.worker.isa
        totals = [self._zeros("float32") for _ in rows]
        cursor = Register(panel.offset + (words + 1) * isa.panel)

        def take(count: int) -> Pointer:
            fetch_ahead(start := panel.take(cursor, count), count)
            return start

        with loop(n.groups) as group:
            inputs = [row + let(group * n.group_rows * self._per_half) for row in rows]
            sums = [self._zeros("int32") for _ in rows]
            with loop(n.group_rows) as row:
                self._add_row(sums, [x + row * self._per_half for x in inputs], take(isa.panel))
            halves = replace(take(isa.panel // 2), lanes=isa.lanes // 2)
            factors = [(halves + i * halves.lanes).load() for i in range(isa.tile_vectors)]
            factors = [let(self._as_float(as_int(x, 16))) for x in factors]
            _add_products(totals, self._as_floats(sums), factors)
            with when(n.has_offsets != 0):
                offsets = self._vectors(take(isa.panel), index(0))
                summed = [[x] * isa.tile_vectors for x in self._input_sums(inputs)]
                _add_products(totals, summed, offsets)
        return [[x.value * 2.0 ** (1 - self.bits) for x in row] for row in totals]

    @property
    def _per_half(self) -> int:
        return 16 // self.bits

    def _zeros(self, dtype: str) -> list[Register]:
        return [Register(self.worker.splat(0, dtype)) for _ in range(self.worker.isa.tile_vectors)]

    def _add_row(self, sums: Sums, inputs: Sequence[Pointer], stored: Pointer) -> None:
        vectors, count = self._vectors(stored, index(0)), 2 * self.worker.isa.lanes
        for field in range(self._per_half):
            up, down = (
                tirx.Broadcast(tirx.const(shift, "int16"), count)
                for shift in (field * self.bits, 16 - self.bits)
            )
            right = [let(as_float(as_int(x, 16) << up >> down)) for x in vectors]
            for row, totals in zip(inputs, sums, strict=True):
                left = let((row + field).splat())
                for total, vector in zip(totals, right, strict=True):
                    total.value = self._accumulate(total.value, left, vector)

    def _input_sums(self, inputs: Sequence[Pointer]) -> list[Expr]:
        """Of one group, in every lane and in the units of m."""
        sums = [Register(self.worker.splat(0, "int32")) for _ in inputs]
        with loop(self.worker.sizes.group_rows) as row:
            for field in range(self._per_half):
                for x, total in zip(inputs, sums, strict=True):
                    word = (x + (row * self._per_half + field)).splat()
                    total.value = self.add_halves(total.value, word)
        return [let(self._as_float(total.value) * 2.0 ** (self.bits - 1)) for total in sums]


def _add_products(totals: Sums, sums: Sequence[Sequence[Expr]], factors: Sequence[Expr]) -> None:
    for row, vectors in zip(totals, sums, strict=True):
        for total, vector, factor in zip(row, vectors, factors, strict=True):
            total.value = vector * factor + total.value


def narrowed(launch: Launch) -> Launch:
    """The same launch, which can also read narrow weights if it is an int16 `matvec`."""
    kernel = launch.kernel
    if type(kernel) is not MatVec or kernel.arithmetic != "int16":
        return launch
    return replace(launch, kernel=NarrowMatVec(**vars(kernel)), sizes=FORM | launch.sizes)
