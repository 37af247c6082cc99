"""Large buffers, on huge pages where the system has them."""

import contextlib
import mmap
import weakref

import torch

from accel.support.memory import HUGE_PAGE

# One arena over SMALL_BYTES is kept, and lent if it is over MOST_KEPT_BYTES. Smaller ones share
# that much again.
SMALL_BYTES, MOST_KEPT_BYTES = 32 * 2**20, 256 * 2**20
_MADV_FREE = 8  # The `mmap` of conda's Python lacks the name.


class Memory:
    """Bytes whose pages can go back to the system while views of them stay valid."""

    def __init__(self, size: int, huge_pages: bool = True) -> None:
        self.size = size
        self._mapping = mmap.mmap(-1, max(size, 8), access=mmap.ACCESS_COPY)
        if huge_pages and size >= HUGE_PAGE:
            self._advise(mmap.MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self) -> None:
        self._advise(mmap.MADV_DONTNEED)

    def lend(self) -> None:
        """The system may take the pages until they are next written, but only if it runs short."""
        if not self._advise(_MADV_FREE):
            self.release()

    def _advise(self, advice: int) -> bool:
        with contextlib.suppress(OSError):
            self._mapping.madvise(advice)
            return True
        return False


class ArenaCache:
    """Fresh pages are slow to get, so a component's latest builds keep theirs between calls."""

    def __init__(self) -> None:
        # Each arena's scratch memory, the oldest first.
        self._kept: weakref.WeakKeyDictionary[Memory, Memory] = weakref.WeakKeyDictionary()
        self._by_size: weakref.WeakValueDictionary[object, Memory] = weakref.WeakValueDictionary()
        self.weight_bytes = 0  # What the builds have asked to pack, in all of its regions.

    def take(self, use: str, size: int) -> Memory:
        """Calls take turns, so builds of one size, as a stack of equal blocks has, share theirs."""
        if (memory := self._by_size.get((use, size))) is None:
            memory = self._by_size[use, size] = Memory(size)
        return memory

    def before_call(self, arena: Memory, scratch: Memory) -> None:
        if self._kept.get(arena) is scratch:
            return
        is_fresh = self._kept.pop(arena, None) is None
        small_bytes = 0
        for other, its_scratch in reversed(list(self._kept.items())):
            is_small = other.size <= SMALL_BYTES
            small_bytes += (other.size + its_scratch.size) * is_small
            if small_bytes > MOST_KEPT_BYTES if is_small else arena.size > SMALL_BYTES:
                other.release()
                if self._kept.pop(other) is not scratch:
                    its_scratch.release()
        self._kept[arena] = scratch
        if is_fresh and arena.size > SMALL_BYTES:
            arena.bytes.zero_()  # A kernel's threads would all wait for the same pages.

    def after_call(self, arena: Memory, scratch: Memory) -> None:
        if arena.size > MOST_KEPT_BYTES:
            arena.lend()
            scratch.lend()
