"""Has each step of a paired tile fetch a little of what comes later, so that memory is never idle.

A step can spare four loads: one for the rows of a later tile, one for the next slice of weights,
and two for streams. With few tiles to share the work, the weights need those two as well.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ...tir.builder import Expr, index
from ..formats import STEP_WORDS
from .thread import CACHE_LINE_WORDS, Pointer, Register, Worker, chunks, let

TILES_AHEAD = 2


@dataclass(frozen=True)
class Stream:
    """A tensor that the next block will read or write, and how far it has been fetched.

    `share` is the words to fetch for each row that is multiplied by a panel, and may be 0.
    """

    start: Pointer
    fetched: Register
    share: Expr


class Fetcher:
    """For one block of rows and one panel. A *pace* is the words fetched for each word summed."""

    def __init__(self, worker: Worker, tiles: Expr, streams: Sequence[Stream]) -> None:
        self._worker, self._streams = worker, streams[: STEP_WORDS - 1]
        self._pace = chunks(worker.isa.panel, tirx.max(tiles, index(1)))
        spare = self._pace * STEP_WORDS <= CACHE_LINE_WORDS
        self._shares = [
            let(tirx.Select(spare, stream.share * worker.isa.paired_rows, index(0)))
            for stream in self._streams
        ]
        self._paces = [chunks(share, worker.sizes.words) for share in self._shares]

    def start_slice(self, following: Pointer, words: Expr) -> None:
        self._weights, self._fetched = following, Register(following.offset)
        self._pieces = [chunks(share * words, self._worker.sizes.words) for share in self._shares]

    def for_tile(self, rows: Sequence[Pointer]) -> Callable[[Expr], None]:
        size = self._worker.sizes.slice
        weights = self._weights.take(self._fetched, size * self._pace)
        runs = [(weights + i * self._pace, self._pace) for i in range(STEP_WORDS)]
        for i, stream in enumerate(self._streams, 1):
            start, pace = stream.start.take(stream.fetched, self._pieces[i - 1]), self._paces[i - 1]
            # A stream with nothing to fetch lends its load to the weights.
            offset = tirx.Select(pace > 0, start.offset, weights.offset_in(start) + i * self._pace)
            runs[i] = (
                replace(start, offset=let(offset)),
                let(tirx.Select(pace > 0, pace, self._pace)),
            )

        def prefetch(word: Expr) -> None:
            for start, pace in runs:
                (start + word * pace).prefetch()
            (rows[0] + (TILES_AHEAD * size + word) * len(rows)).prefetch(level=1)

        return prefetch
