"""Noticing that a mapped file has changed, without reading it."""

from __future__ import annotations

import os
import weakref
from typing import NamedTuple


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
