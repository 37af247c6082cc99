"""Large buffers, on huge pages where the system has them."""

import contextlib
import mmap
import weakref

import torch

HUGE_PAGE = 2 * 2**20
# Working memory up to the first size is always kept, and over the second never.
SMALL_BYTES, MOST_KEPT_BYTES = 32 * 2**20, 256 * 2**20


class Memory:
    """Bytes whose pages can go back to the system while views of them stay valid."""

    def __init__(self, size: int, huge_pages: bool = True) -> None:
        self.size = size
        self._mapping = mmap.mmap(-1, max(size, 8), access=mmap.ACCESS_COPY)
        if huge_pages and size >= HUGE_PAGE:
            self._advise("MADV_HUGEPAGE")
        self.bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self) -> None:
        self._advise("MADV_DONTNEED")

    def _advise(self, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._mapping.madvise(getattr(mmap, advice))


class Keeper:
    """Fresh pages are slow to get, so of a component's builds the last to run keeps its own."""

    def __init__(self) -> None:
        self._kept: weakref.WeakSet[Memory] = weakref.WeakSet()

    def before_call(self, arena: Memory, scratch: Memory) -> None:
        if arena.size > SMALL_BYTES:
            for other in set(self._kept) - {arena, scratch}:
                other.release()
            self._kept = weakref.WeakSet((arena, scratch))

    def after_call(self, arena: Memory, scratch: Memory) -> None:
        if arena.size > MOST_KEPT_BYTES:
            arena.release()
            scratch.release()
