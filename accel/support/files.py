"""Large files: finding room for them, reading them, and noticing a change to one."""

from __future__ import annotations

import os
import shutil
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

Part = TypeVar("Part")
Result = TypeVar("Result")
# Hashing is quick, but a disk serves several readers sooner than it does one.
READERS = 4
IN_MEMORY = ("tmpfs", "ramfs")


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


def free_disk_bytes(folder: Path) -> int:
    """0 where files would take memory, as in a tmpfs."""
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    path = folder.resolve()
    kind = next((mounts[each] for each in (path, *path.parents) if each in mounts), None)
    return 0 if kind in IN_MEMORY else shutil.disk_usage(path).free


def in_threads(read: Callable[[Part], Result], parts: Collection[Part]) -> list[Result]:
    try:
        with ThreadPoolExecutor(READERS) as pool:
            return list(pool.map(read, parts))
    except RuntimeError:  # No pool takes work once the main thread has ended, though others go on.
        return list(map(read, parts))
