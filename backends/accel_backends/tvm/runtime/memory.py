"""Large buffers, on huge pages where the system has them."""

import contextlib
import mmap

import torch

HUGE_PAGE = 2 * 2**20


class Memory:
    """Bytes whose pages can go back to the system while views of them stay valid."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, max(size, 8), access=mmap.ACCESS_COPY)
        if size >= HUGE_PAGE:
            self._advise("MADV_HUGEPAGE")
        self.bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self) -> None:
        self._advise("MADV_DONTNEED")

    def _advise(self, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._mapping.madvise(getattr(mmap, advice))
