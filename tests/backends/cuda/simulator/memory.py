"""Global and shared memory, which fault where a GPU would, and also where it might by luck not."""

from __future__ import annotations

import bisect
import ctypes

import numpy as np

NOBODY, SEVERAL = -1, -2
# As fp16, bf16 or fp32, bytes that nothing has written are a NaN.
UNWRITTEN = 0xFF


class FaultError(AssertionError):
    pass


def require(condition: object, what: str) -> None:
    if not condition:
        raise FaultError(what)


def _elements(offsets: np.ndarray, size: int, count: int) -> np.ndarray:
    require(not (offsets % (size * count)).any(), "a misaligned access")
    return (offsets // size)[:, None] + np.arange(count)


class GlobalMemory:
    """Ranges of this process's own addresses."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._sizes: dict[int, int] = {}

    def add(self, start: int, size: int) -> None:
        bisect.insort(self._starts, start)
        self._sizes[start] = size

    def remove(self, start: int) -> None:
        self._starts.remove(start)

    def span(self, first: int, stop: int) -> np.ndarray:
        before = bisect.bisect_right(self._starts, first)
        start = self._starts[before - 1] if before else None
        require(start and stop <= start + self._sizes[start], "an access outside any allocation")
        return np.frombuffer((ctypes.c_char * (stop - first)).from_address(first), np.uint8)

    def _locate(self, addresses: np.ndarray, size: int, count: int) -> tuple:
        first, addresses = int(addresses.min()), addresses.astype(np.int64)
        data = self.span(first, int(addresses.max()) + size * count).view(f"u{size}")
        return data, _elements(addresses, size, count) - first // size

    def load(self, addresses: np.ndarray, size: int, count: int) -> np.ndarray:
        if not len(addresses):
            return np.empty((0, count), f"u{size}")
        data, index = self._locate(addresses, size, count)
        return data[index]

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        data, index = self._locate(addresses, values.itemsize, values.shape[1])
        data[index] = values
        require((data[index] == values).all(), "threads store different values to one address")


class SharedMemory:
    """Every block's words. Two threads that meet at one with no barrier between them are a fault.

    So if a kernel passes, its threads give the same result in any order, the serial one included.
    """

    def __init__(self, blocks: int, threads: int, size: int) -> None:
        self._threads, self._size = threads, size
        shape = blocks, size // 4
        self._words = np.full(shape, UNWRITTEN * 0x01010101, np.uint32)
        self._writer, self._reader = np.full(shape, NOBODY), np.full(shape, NOBODY)
        self._in_flight = np.zeros(shape, bool)
        self._copies: list[tuple[np.ndarray, ...]] = []
        self.groups = np.zeros(blocks * threads, int)

    def _index(self, who: np.ndarray, addresses: np.ndarray, count: int) -> tuple:
        require(int(addresses.max()) + 4 * count <= self._size, "an access outside shared memory")
        index = (who // self._threads)[:, None], _elements(addresses.astype(int), 4, count)
        require(not self._in_flight[index].any(), "an access to a copy that may not have arrived")
        return index

    def _require_own(self, marks: np.ndarray, who: np.ndarray) -> None:
        require(((marks == NOBODY) | (marks == who[:, None])).all(), "a race in shared memory")

    def load(
        self, who: np.ndarray, addresses: np.ndarray, count: int, by_warp: bool = False
    ) -> np.ndarray:
        index = self._index(who, addresses, count)
        self._require_own(self._writer[index], np.full_like(who, NOBODY) if by_warp else who)
        self._reader[index] = SEVERAL
        return self._words[index]

    def store(self, who: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> tuple:
        index = self._index(who, addresses, values.shape[1])
        for marks in (self._reader, self._writer):
            self._require_own(marks[index], who)
        self._words[index], self._writer[index] = values, who[:, None]
        self._require_own(self._writer[index], who)
        return index

    def start_copy(self, who: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> None:
        index = self.store(who, addresses, values)
        self._in_flight[index] = True
        self._copies.append((who, self.groups[who], *index))

    def await_copies(self, waiting: np.ndarray, open_groups: int) -> None:
        copies, self._copies = self._copies, []
        for copy in copies:
            who, group, blocks, words = copy
            done = waiting[who] & (group < self.groups[who] - open_groups)
            self._in_flight[blocks[done], words[done]] = False
            self._writer[blocks[done], words[done]] = who[done, None]
            if not done.all():
                self._copies.append(tuple(part[~done] for part in copy))

    def barrier(self, blocks: np.ndarray) -> None:
        self._writer[blocks] = self._reader[blocks] = NOBODY
