"""How much memory a build's copies of its weights may take."""

from __future__ import annotations

import math

from accel.support import memory

# Copies leave this much for other components and their checks. Where that is not free, they take
# a third of what is, but never the last of it.
SPARE_BYTES, LAST_BYTES = 3 * memory.GIB, memory.GIB
# A packed copy of 16-bit weights is larger than they are by less than this share.
SLIGHT_GROWTH = 1 / 16


class Room:
    """It has no limit until `measure` is called."""

    def __init__(self) -> None:
        self._bytes = self._pages = math.inf

    def measure(self, working: int, in_files: int) -> None:
        """The call takes `working` bytes and, with no copies, reads `in_files` from checkpoints."""
        free = memory.free_bytes() - working
        self._bytes = max(free - SPARE_BYTES, min(free // 3, free - LAST_BYTES))
        # Files' pages count as free, but those that do not fit are read from disk in every call.
        self._pages = free - LAST_BYTES - in_files - memory.resident_file_bytes()

    def take(self, size: float, in_files: int = 0) -> bool:
        """Whether a copy fits, which spares reading `in_files` bytes. If so, it is counted."""
        added = size - in_files
        if size > max(self._bytes, 0) or added > max(self._pages, size * SLIGHT_GROWTH):
            return False
        self._bytes, self._pages = self._bytes - size, self._pages - added
        return True
