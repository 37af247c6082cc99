"""Rotates runs of int8's operands, so that an outlier is spread over its whole run.

    x · w = (H S x) · (H S w)

H is the orthonormal Hadamard matrix, which takes one addition for each value and bit of its index.
S flips signs in a fixed random pattern, or H would turn an offset into an outlier. Rotated values
are nearly normal whatever the data, so nothing needs calibration. A run is 16 vectors, and the
last ones of a row are shorter.
"""

import hashlib
from collections.abc import Iterable, Sequence

from tvm import tirx

from ...tir.builder import Expr, index, loop
from .thread import Pointer, Worker, divide, let

RUN_VECTORS = (16, 8, 4, 1)
_SIGNS = int.from_bytes(hashlib.sha256().digest())


def _signs(size: int) -> list[float]:
    return [(1 - 2 * (_SIGNS >> at & 1)) * size**-0.5 for at in range(size)]


def _vector(values: Sequence[float]) -> Expr:
    return tirx.Shuffle([tirx.const(x, "float32") for x in values], [*range(len(values))])


def _bits(size: int) -> list[int]:
    return [1 << bit for bit in range(size.bit_length() - 1)]


def _runs(worker: Worker, values: Expr) -> Iterable[tuple[Expr, Expr, int]]:
    """The start and stop of the runs of each size, and that size."""
    start = index(0)
    for size in (vectors * worker.isa.lanes for vectors in RUN_VECTORS):
        stop = let(divide(values, size)[0] * size)
        yield start, stop, size
        start = stop


def _mix(vectors: Sequence[Expr]) -> list[Expr]:
    """H across the vectors, in each lane."""
    vectors = list(vectors)
    for bit in _bits(len(vectors)):
        for at in (at for at in range(len(vectors)) if not at & bit):
            low, high = vectors[at], vectors[at + bit]
            vectors[at], vectors[at + bit] = let(low + high), let(low - high)
    return vectors


def rotate_row(worker: Worker, row: Pointer, values: Expr) -> None:
    """In place. `values` is whole vectors."""
    lanes = worker.isa.lanes
    for start, stop, size in _runs(worker, values):
        signs, places = _signs(size), range(0, size, lanes)
        with loop(start, stop, size) as first:
            run = (row + first).fixed()
            vectors = [let((run + at).load() * _vector(signs[at : at + lanes])) for at in places]
            for at, vector in zip(places, _mix(vectors), strict=True):
                for bit in _bits(lanes):
                    partners = tirx.Shuffle([vector], [lane ^ bit for lane in range(lanes)])
                    own = _vector([-1.0 if lane & bit else 1.0 for lane in range(lanes)])
                    vector = let(vector * own + partners)
                (run + at).store(vector)


def rotate_columns(worker: Worker, columns: Pointer, values: Expr, signs: Pointer) -> None:
    """The same for one vector of a panel's columns. `signs` is room for a run's."""
    width = worker.isa.panel
    for start, stop, size in _runs(worker, values):
        for at in range(0, size, worker.isa.lanes):
            (signs + at).store(_vector(_signs(size)[at : at + worker.isa.lanes]))
        with loop(start, stop, size) as first:
            run = (columns + first * width).fixed()
            with loop(size) as at:
                (run + at * width).store((run + at * width).load() * (signs + at).splat())
            for bit in _bits(size):
                with loop(0, size, 2 * bit) as low, loop(low, low + bit) as at:
                    pair = [run + (at + i) * width for i in (0, bit)]
                    mixed = _mix([let(place.load()) for place in pair])
                    for place, vector in zip(pair, mixed, strict=True):
                        place.store(vector)
