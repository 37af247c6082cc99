"""Packed weights in files, which processes map and so share.

An entry has the values that one build lacked, and an index with each one's place and hash. A value
is named by its recipe and its weights' hashes, so any entry may serve any build.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import mmap
import os
import stat
import time
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path

import numpy as np
import xxhash

from accel.errors import AccelError
from accel.protocol import MappedBytes
from accel.store import WEIGHTS, Store, most_weight_bytes
from accel.store.manifest import MAPPED
from accel.support.files import READERS, OpenFile, free_disk_bytes, in_threads

# Less than this is packed in a moment, and is not worth a file.
LEAST_BYTES = 64 * 2**20
# An entry may take this share of the disk's free space.
_DISK_SHARE = 1 / 4
_INDEX = "index.json"
# The entries that this process has mapped. Evicting one for another would recur at each start.
_used: set[Path] = set()


# For each value's name: its offset, its size and its hash.
Index = Mapping[str, tuple[int, int, int]]


class _MappedFile:
    def __init__(self, path: Path, index: Index) -> None:
        self._file, self._index = OpenFile(path), index
        whole = _map(self._file.descriptor)
        self.values = {name: whole[at : at + size] for name, (at, size, _) in index.items()}

    def is_intact(self) -> bool:
        hashes = in_threads(xxhash.xxh3_128_intdigest, self.values.values())
        return hashes == [hashed for *_, hashed in self._index.values()]

    def is_unchanged(self) -> bool:
        try:
            now, before = self._file.status_now(), self._file.status
        except OSError:  # As on a network, once it has been deleted.
            return False
        # Pruning changes the status too, but leaves the bytes to those who have mapped them.
        if now._replace(changed_ns=before.changed_ns) == before != now and self.is_intact():
            self._file.status = now
        return now == self._file.status


def find(store: Store, sizes: Mapping[str, int]) -> dict[str, MappedBytes]:
    """Map those of the named values that are stored."""
    if sum(sizes.values()) < LEAST_BYTES:
        return {}
    indexes, found = {}, dict[str, MappedBytes]()
    for folder in store.folders(WEIGHTS):
        with contextlib.suppress(OSError):  # It may have just been pruned.
            indexes[folder] = json.loads((folder / _INDEX).read_bytes())

    def useful_bytes(folder: Path) -> int:
        return sum(sizes[name] for name in indexes[folder].keys() & sizes.keys() - found.keys())

    for folder in sorted(indexes, key=useful_bytes, reverse=True):
        if useful_bytes(folder) >= LEAST_BYTES:
            found |= _mapped(store, indexes[folder], sizes.keys() - found.keys())
    return found


def add(
    store: Store, sizes: Mapping[str, int], make: Callable[[], Iterable[memoryview]], owner: str
) -> dict[str, MappedBytes]:
    """Store and map the values that `make` gives in turn, unless there is no room for them."""

    def write(folder: Path) -> None:
        _make_room(store, sum(sizes.values()))
        index = _write_values(folder / MAPPED, sizes, make())
        (folder / _INDEX).write_text(json.dumps(index), encoding="utf-8")
        # A file system's clock is coarse, and a write within this tick must change the time too.
        os.utime(folder / MAPPED, (earlier := time.time() - 60, earlier))
        # Cutting a mapped file short would end the processes that are reading it.
        mode = stat.S_IMODE((folder / MAPPED).stat().st_mode)
        (folder / MAPPED).chmod(mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))

    if store.is_read_only or not LEAST_BYTES <= sum(sizes.values()) <= most_weight_bytes():
        return {}
    try:
        with store.open(WEIGHTS, sorted(sizes), write, f"packed weights: {owner}") as folder:
            index = json.loads((folder / _INDEX).read_bytes())
    except (OSError, AccelError):
        return {}
    return _mapped(store, index, sizes)


def _write_values(path: Path, sizes: Mapping[str, int], values: Iterable[memoryview]) -> Index:
    """Not through a mapping, where a full disk would end the process."""
    index, starts = {}, [0, *itertools.accumulate(x + -x % mmap.PAGESIZE for x in sizes.values())]
    with path.open("w+b") as file:
        os.posix_fallocate(file.fileno(), 0, starts[-1])
        # Fresh pages are slow to get, and a file takes one writer at a time but many readers.
        pages = np.frombuffer(_map(file.fileno()), np.uint8)[:: mmap.PAGESIZE]
        in_threads(np.sum, np.array_split(pages, READERS))
        for name, start, data in zip(sizes, starts[:-1], values, strict=True):
            index[name] = start, len(data), xxhash.xxh3_128_intdigest(data)
            file.seek(start)
            file.write(data)
    return index


def _map(descriptor: int) -> memoryview:
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def _make_room(store: Store, size: int) -> None:
    entries, limit = store.entries(WEIGHTS), most_weight_bytes()
    room = limit - size - sum(entry.size for entry in entries if entry.path in _used)
    if room < 0:
        raise AccelError("This process's other weights fill the cache.")
    store.prune(room, [entry for entry in entries if entry.path not in _used])
    if size > free_disk_bytes(store.cache_dir) * _DISK_SHARE:
        raise AccelError("The folder is in memory, or its disk is nearly full.")


def _mapped(store: Store, index: Index, names: Container[str]) -> dict[str, MappedBytes]:
    """Nothing if the entry is damaged, and it is then removed."""
    if not (folder := store.find(WEIGHTS, sorted(index))):
        return {}
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileNotFoundError, ValueError):  # It is gone, or empty.
            file = _MappedFile(folder / MAPPED, {x: index[x] for x in index if x in names})
            if file.is_intact():
                _used.add(folder)
                return {x: MappedBytes(data, file.is_unchanged) for x, data in file.values.items()}
        store.discard(WEIGHTS, sorted(index))
    return {}
