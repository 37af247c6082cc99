"""Weights that stay in the file that they are mapped from, as `from_pretrained` leaves them.

PyTorch cannot mark them. But the mapping is private, so a write gives its page a copy, which Linux
reports. Any other page holds what the file does, and the file's status says if that has changed.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import re
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.overrides import TorchFunctionMode

from accel.store import Store
from accel.support.files import OpenFile, in_threads

# The weights of a smaller file move into memory, where watching them costs nothing.
LEAST_FILE_BYTES = 256 * 2**20
# A file system's clock is coarse, so a file this new could change again and keep its status.
LEAST_AGE_SECONDS = 2
_PRIVATE_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) rw.p (\w+) \S+ ([1-9]\d*) +(.*)$", re.MULTILINE)
# A page's top three bits in /proc/self/pagemap are: present, swapped, and a file's.
_FLAGS_SHIFT, _PRESENT_COPY, _SWAPPED_COPY = 61, 0b100, 0b010
_storage_start = torch._C._data_address  # type: ignore[attr-defined]


class Mapping(NamedTuple):
    addresses: range
    offset: int
    inode: int
    path: bytes


def file_mappings() -> list[Mapping]:
    """Those that are private and writable. This takes milliseconds."""
    maps = Path("/proc/self/maps")
    found = _PRIVATE_FILE_MAPPING.findall(maps.read_bytes()) if maps.exists() else []
    return [
        Mapping(range(int(start, 16), int(end, 16)), int(offset, 16), int(inode), path)
        for start, end, offset, inode, path in found
    ]


@dataclass(frozen=True, eq=False)
class _Place:
    """`size` bytes at `offset` in a file, which `storage` keeps mapped at `address`."""

    file: OpenFile
    offset: int
    size: int
    address: int
    storage: torch.UntypedStorage

    @property
    def pages(self) -> range:
        return range(self.address // mmap.PAGESIZE, -(-(self.address + self.size) // mmap.PAGESIZE))

    def map_again(self) -> memoryview:
        """Pages that are read through this leave the process when it is dropped."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        size, start = lead + self.size, self.offset - lead
        mapping = mmap.mmap(self.file.descriptor, size, access=mmap.ACCESS_COPY, offset=start)
        return memoryview(mapping)[lead:]


_places: weakref.WeakValueDictionary[tuple[int, int], _Place] = weakref.WeakValueDictionary()
# By a file's status, and then an offset and a size.
_hashes: dict[tuple[int, ...], dict[tuple[int, int], int]] = {}


class InFiles:
    """Those of some tensors that still hold their files' bytes. `hashes` is by their `id`."""

    def __init__(
        self,
        tensors: Iterable[torch.Tensor],
        mappings: Callable[[], list[Mapping]],
        store: Store | None,
    ) -> None:
        self._faults = _faults()
        found = unwritten(tensors, mappings)
        self._tensors, self._places = [tensor for tensor, _ in found], [place for _, place in found]
        self._starts = list(map(_storage_start, self._tensors))
        self._files, self._runs = {place.file for place in self._places}, _runs(self._places)
        for file in self._files:
            _hash(file, [place for place in self._places if place.file is file], store)
        self.hashes = {id(x): _hashes[at.file.status][at.offset, at.size] for x, at in found}
        _places.update({(place.address, place.size): place for place in self._places})

    def holds(self) -> bool:
        if not self._tensors:
            return True
        if list(map(_storage_start, self._tensors)) != self._starts:
            return False
        try:
            # No page is copied without a fault, and counting those is far quicker than looking.
            if (faults := _faults()) != self._faults and any(x.any() for x in _copied(self._runs)):
                return False
            self._faults = faults
            return all(file.status_now() == file.status for file in self._files)
        except OSError:
            return False


def unwritten(
    tensors: Iterable[torch.Tensor], mappings: Callable[[], list[Mapping]]
) -> list[tuple[torch.Tensor, _Place]]:
    """Those that can stay in their files."""
    found, file_of = [], functools.cache(_open)
    for tensor in tensors:
        if (storage := tensor.untyped_storage()).resizable() or not _is_dense(tensor):
            continue
        first, last = (address := _address(tensor)), address + tensor.nbytes - 1
        for mapping in (x for x in mappings() if first in x.addresses and last in x.addresses):
            if file := file_of(mapping):
                offset = mapping.offset + address - mapping.addresses.start
                found.append((tensor, _Place(file, offset, tensor.nbytes, address, storage)))
    try:
        flags = _copied([place.pages for _, place in found]) if found and _is_reported() else []
    except OSError:
        return []
    return [each for each, copied in zip(found, flags, strict=False) if not copied.any()]


def from_file(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in a mapping of their own if the tensor is one that stays in its file."""
    with contextlib.suppress(OSError):
        if (place := _place_of(tensor)) and not _copied([place.pages])[0].any():
            return torch.frombuffer(place.map_again(), dtype=tensor.dtype).view(tensor.shape)
    return tensor


class _FromFiles(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") not in ("__get__", "__set__"):
            args = [from_file(x) if type(x) is torch.nn.Parameter else x for x in args]
        return function(*args, **kwargs or {})


def reading_from_files(weights: Iterable[torch.Tensor]) -> AbstractContextManager[object]:
    """For eager code that writes to none of these: it leaves no page of their files resident."""
    stays = _places and any(map(stays_in_file, weights))
    return _FromFiles() if stays else contextlib.nullcontext()


def stays_in_file(tensor: torch.Tensor) -> bool:
    return _place_of(tensor) is not None


def _place_of(tensor: torch.Tensor) -> _Place | None:
    return _places.get((_address(tensor), tensor.nbytes)) if _is_dense(tensor) else None


def _open(mapping: Mapping) -> OpenFile | None:
    if len(mapping.addresses) < LEAST_FILE_BYTES:
        return None
    try:
        file = OpenFile(mapping.path)
    except OSError:  # It has been deleted.
        return None
    is_settled = time.time() - file.status.changed_ns / 1e9 >= LEAST_AGE_SECONDS
    return file if file.status.inode == mapping.inode and is_settled else None


def _hash(file: OpenFile, places: Sequence[_Place], store: Store | None) -> None:
    """A hash of the values, and not the file's name, so that a copy of it shares its checks."""
    known = _hashes.setdefault(file.status, {})
    missing = {(x.offset, x.size): x for x in places if (x.offset, x.size) not in known}
    spans, hashes = sorted(missing), None

    @functools.cache
    def read() -> list[int]:
        return in_threads(lambda span: xxhash.xxh3_128_intdigest(missing[span].map_again()), spans)

    if store and spans:
        with contextlib.suppress(OSError):
            hashes = store.remember("hashes", [file.status, spans], read, "a checkpoint's weights")
    known.update(zip(spans, hashes or read(), strict=True))


def _is_dense(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > 0 and not is_lazy


def _address(tensor: torch.Tensor) -> int:
    return _storage_start(tensor) + tensor.storage_offset() * tensor.itemsize


def _runs(places: Iterable[_Place]) -> list[range]:
    """The pages of the places, joined where they touch."""
    runs: list[range] = []
    for pages in sorted((place.pages for place in places), key=lambda pages: pages.start):
        if runs and pages.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, pages.stop))
        else:
            runs.append(pages)
    return runs


def _copied(runs: Sequence[range]) -> list[np.ndarray]:
    """For each page of each run, whether it is the process's own, and not a file's."""
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        words = [os.pread(table.fileno(), 8 * len(run), 8 * run.start) for run in runs]
    if [len(each) for each in words] != [8 * len(run) for run in runs]:
        raise OSError("pagemap is cut short")
    flags = (np.frombuffer(each, np.uint8)[7::8] >> _FLAGS_SHIFT % 8 for each in words)
    return [(each == _PRESENT_COPY) | (each == _SWAPPED_COPY) for each in flags]


def _faults() -> tuple[int, ...]:
    if os.name != "posix":
        return ()
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt, usage.ru_majflt


@functools.cache
def _is_reported() -> bool:
    """Some sandboxes imitate Linux, and count no faults or report no pages."""
    page, before = (
        np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8),
        _faults(),
    )
    page[0], number = 1, page.ctypes.data // mmap.PAGESIZE
    return _faults() != before and bool(_copied([range(number, number + 1)])[0].all())
