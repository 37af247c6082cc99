"""Small buffers side by side on huge pages, which one of them alone would not fill.

Weights that are read once for each token stream much faster from such pages.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

import torch

from ...runtime.layout import round_up
from ...runtime.memory import HUGE_PAGE, Memory

SLAB_BYTES = 16 * HUGE_PAGE
_CACHE_LINE = 64


class Slabs:
    """A slab is freed with the last buffer in it."""

    def __init__(self) -> None:
        self._lock, self._used = threading.Lock(), 0
        self._latest: Callable[[], torch.Tensor | None] = lambda: None

    def take(self, size: int) -> torch.Tensor:
        with self._lock:
            slab = self._latest()
            if slab is None or self._used + size > len(slab):
                slab = Memory(round_up(max(size, SLAB_BYTES), HUGE_PAGE) + HUGE_PAGE).bytes
                self._latest, self._used = weakref.ref(slab), -slab.data_ptr() % HUGE_PAGE
            start, self._used = self._used, self._used + round_up(size, _CACHE_LINE)
            return slab[start : start + size]
