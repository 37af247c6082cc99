"""Mapped files: reading their parts, and noticing a change without reading them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")
# Hashing is quick, but a disk serves several readers sooner than it does one.
READERS = 4


class Status(NamedTuple):
    device: int
    inode: int
    size: int
    written_ns: int  # A program can set this, as `cp -p` does.
    changed_ns: int  # This also moves with the file's links and permissions.


class OpenFile:
    """It stays the same file when its path is given to another."""

    def __init__(self, path: bytes | os.PathLike[str]) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.status = self.status_now()

    def status_now(self) -> Status:
        now = os.fstat(self.descriptor)
        return Status(now.st_dev, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)


def in_threads(read: Callable[[Part], Result], parts: Collection[Part]) -> list[Result]:
    try:
        with ThreadPoolExecutor(READERS) as pool:
            return list(pool.map(read, parts))
    except RuntimeError:  # No pool takes work once the main thread has ended, though others go on.
        return list(map(read, parts))
