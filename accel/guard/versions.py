"""Names a tensor's values without reading them on every call.

A storage is hashed once and then marked copy-on-write. PyTorch clears that mark on any write, also
one through `.data`, which `Tensor._version` misses. Memory that can be written behind PyTorch's
back, as by NumPy or another process, is hashed every time. `mapped` has another way for
weights in large files.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
import xxhash
from torch._C._dynamo.guards import TensorGuards

from accel.errors import UnsupportedError
from accel.guard import mapped
from accel.guard.mapped import file_mappings
from accel.store import Store
from accel.support import memory

Mappings = Callable[[], list[mapped.Mapping]]


class Version(NamedTuple):
    """Equal versions mean equal values."""

    hashed: int
    offset: int | torch.SymInt
    strides: tuple[int, ...]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Tracked(NamedTuple):
    """A tensor as the protocol's `Weight`."""

    version: Hashable
    tensor: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.tensor.detach()


# One table for all components: two that share a tensor also share its mark.
_hashes: dict[int, int | None] = {}  # By `_storage_of`.
_marking = threading.Lock()
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_storage_of = torch._C._storage_address  # type: ignore[attr-defined]
# `data_ptr` would clear a mark.
_storage_start = torch._C._data_address  # type: ignore[attr-defined]


def require_plain(tensor: torch.Tensor, what: str) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise UnsupportedError(f"{what} is a {type(tensor).__name__}, not a plain tensor")
    if tensor.is_meta:
        raise UnsupportedError(f"{what} is offloaded or not loaded (it is on the meta device)")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnsupportedError(f"{what} is a sparse, quantised or nested tensor")


def unusual_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """With one channel or one pixel, a tensor can be both contiguous and channels last."""
    strides = tensor.stride()
    is_channels_last = len(strides) > 3 and strides[1] == 1 != strides[2]
    return strides if is_channels_last or not tensor.is_contiguous() else None


def version(tensor: torch.Tensor, mappings: Mappings = file_mappings) -> Version:
    """For many tensors at once, pass a cached `file_mappings`, which takes milliseconds."""
    if (hashed := known_hash(tensor)) is None:
        with _marking:
            hashed = _hash_and_mark(tensor, mappings)
    return _version(tensor, hashed)


def rehashed(tensor: torch.Tensor, storages: dict[int, int]) -> Version:
    """Its version, by reading it again. `storages` collects hashes, for tensors that share one."""
    if known_hash(tensor) is None:
        return _version(tensor, _hash_values(mapped.from_file(tensor)))
    if (place := _storage_of(tensor)) not in storages:
        storages[place] = _hash_storage(tensor)
    return _version(tensor, storages[place])


def _version(tensor: torch.Tensor, hashed: int) -> Version:
    hashed ^= _signs(tensor)
    offset = tensor.storage_offset()
    return Version(hashed, offset, tensor.stride(), tensor.shape, tensor.dtype, tensor.device)


def _signs(tensor: torch.Tensor) -> int:
    """With these flags, the same bytes stand for other values."""
    return tensor.is_conj() + 2 * tensor.is_neg()


def known_hash(tensor: torch.Tensor) -> int | None:
    """Its storage's, if nothing has written to that since it was hashed."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return _hashes.get(_storage_of(tensor)) if is_plain and _is_marked(tensor) else None


def adopt_hash(copy: torch.Tensor, original: torch.Tensor, hashed: int) -> bool:
    """Give a new copy its original's hash, if the two storages hold the same bytes."""
    layouts = {(x.dtype, x.stride(), x.untyped_storage().nbytes()) for x in (copy, original)}
    place, storage = _storage_of(copy), copy.untyped_storage()
    if len(layouts) > 1 or storage.nbytes() != copy.nbytes or copy.is_meta or place in _hashes:
        return False
    with _marking:
        weakref.finalize(storage, _hashes.pop, place)
        _hashes[place] = hashed if _mark(copy) else None
    return True


class Reading:
    """The versions of many tensors, and a test that they still hold with no Python loop."""

    def __init__(self, tensors: Iterable[torch.Tensor], store: Store | None = None) -> None:
        """`store` keeps the hashes of weights in files."""
        self._tensors = tuple({id(tensor): tensor for tensor in tensors}.values())
        mappings = functools.cache(file_mappings)
        self._in_files = mapped.InFiles(self._tensors, mappings, store)
        in_files = self._in_files.hashes
        self._marked = [tensor for tensor in self._tensors if id(tensor) not in in_files]
        # Eager can run on mapped weights that do not fit, since the system pages them in and out.
        needed = _bytes_to_move(self._marked, mappings)
        if needed > memory.ALWAYS_FITS and needed > memory.free_bytes():
            raise UnsupportedError("there is too little free memory to hold its weights")
        versions = [
            _version(x, in_files[id(x)]) if id(x) in in_files else version(x, mappings)
            for x in self._tensors
        ]
        self._versions = dict(zip(map(id, self._tensors), versions, strict=True))
        self._hashes = [self.of(tensor).hashed ^ _signs(tensor) for tensor in self._marked]
        self._offsets = [each.offset for each in versions]
        # It compares types, dtypes and devices too.
        self._layouts = TensorGuards(
            *self._tensors,
            dynamic_dims_sizes=[list(each.shape) for each in versions],  # type: ignore[misc]
            dynamic_dims_strides=[list(each.strides) for each in versions],  # type: ignore[misc]
        )

    def of(self, tensor: torch.Tensor) -> Version:
        return self._versions[id(tensor)]

    def holds(self) -> bool:
        """False may be a false alarm, as for a tensor that cannot be marked."""
        return (
            self._layouts.check(*self._tensors)
            and all(map(_is_marked, self._marked))
            and list(map(_hashes.get, map(_storage_of, self._marked))) == self._hashes
            and list(map(torch.Tensor.storage_offset, self._tensors)) == self._offsets
            and self._in_files.holds()
        )


def _hash_and_mark(tensor: torch.Tensor, mappings: Mappings) -> int:
    require_plain(tensor, "a weight")
    if _may_be_external(tensor):
        if has_aliases(tensor):
            return _hash_values(tensor)
        if _is_mapped(tensor, mappings):
            take_over(tensor)
    storage, place = tensor.untyped_storage(), _storage_of(tensor)
    if place not in _hashes:
        weakref.finalize(storage, _hashes.pop, place)
    _hashes[place] = None
    if not _mark(tensor):
        return _hash_values(tensor)
    hashed = _hashes[place] = _hash_storage(tensor)
    return hashed


def take_over(tensor: torch.Tensor) -> None:
    """Move it into PyTorch's own memory, which can be marked, unless another tensor shares it."""
    if _may_be_external(tensor) and not has_aliases(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()


def bytes_to_move(tensors: Sequence[torch.Tensor]) -> int:
    """The size of those that are mapped from a file, and that a `Reading` would copy."""
    mappings = functools.cache(file_mappings)
    staying = {id(tensor) for tensor, _ in mapped.unwritten(tensors, mappings)}
    return _bytes_to_move((tensor for tensor in tensors if id(tensor) not in staying), mappings)


def _bytes_to_move(tensors: Iterable[torch.Tensor], mappings: Mappings) -> int:
    unmarked = itertools.filterfalse(_is_marked, tensors)  # Taking an address clears a mark.
    movable = (each for each in unmarked if _may_be_external(each) and not has_aliases(each))
    return sum(each.nbytes for each in movable if _is_mapped(each, mappings))


def _may_be_external(tensor: torch.Tensor) -> bool:
    # A storage stops being resizable once NumPy sees it, and never is if PyTorch does not own it.
    return not tensor.untyped_storage().resizable()


def _is_mapped(tensor: torch.Tensor, mappings: Mappings) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return tensor.is_cpu and any(address in mapping.addresses for mapping in mappings())


def _mark(tensor: torch.Tensor) -> bool:
    try:
        tensor.detach()._lazy_clone()  # type: ignore[attr-defined]
    except RuntimeError:  # The memory is not PyTorch's own.
        return False
    return True


def has_aliases(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()  # Held, or torch 2.8 would not count it.
    # transformers loads a buffer as a view of a tensor that nothing else refers to.
    has_own_base = tensor._base is not None and _base_references(tensor) == _REFERENCES_OF_SOLE_VIEW
    users = torch._C._storage_Use_Count(storage._cdata)
    return users > 2 + has_own_base  # This tensor, and the storage's Python object.


def _base_references(view: torch.Tensor) -> tuple[int, int]:
    base: torch.Tensor = view._base  # type: ignore[assignment]
    return base._use_count(), sys.getrefcount(base)  # type: ignore[attr-defined]


with torch.inference_mode(False):
    _REFERENCES_OF_SOLE_VIEW = _base_references(torch.empty(1, device="cpu").view(1))


def _hash_values(tensor: torch.Tensor) -> int:
    values = tensor.detach().cpu().contiguous()
    return _hash(_storage_start(values) + values.storage_offset() * values.itemsize, values.nbytes)


def _hash_storage(tensor: torch.Tensor) -> int:
    """For a marked tensor, which stays marked."""
    storage = tensor.untyped_storage().cpu()
    if tensor.is_cpu:
        return _hash(_storage_start(tensor), storage.nbytes())
    _mark(tensor)  # Copying it may have cleared that.
    return _hash(storage.data_ptr(), storage.nbytes())


def _hash(address: int, size: int) -> int:
    data = (ctypes.c_char * size).from_address(address) if size else b""
    return xxhash.xxh3_128_intdigest(data)  # type: ignore[arg-type]
