"""Lets the check run where eager's tensors would not fit, by moving new ones to temporary files.

The system can page those out, so the check needs room only for one operator at a time.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from accel.guard.versions import has_aliases
from accel.support import memory

# Asking how much memory is free takes longer than making a smaller tensor does.
LEAST_BYTES = 2**20


class Spilling(TorchFunctionMode):
    """Keeps `reserve` bytes free for the next operator."""

    def __init__(self, folder: Path, reserve: int) -> None:
        super().__init__()
        self._folder, self._reserve = folder, reserve

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") != "__get__":
            given = set(map(id, tree_leaves((args, kwargs))))
            with torch._C.DisableTorchFunction():
                for each in tree_leaves(result):
                    if id(each) not in given and _is_new(each) and self._is_short():
                        self._spill(each)
        return result

    def _is_short(self) -> bool:
        return memory.free_bytes() < self._reserve

    def _spill(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.write((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
            file.flush()
            os.fsync(file.fileno())  # Only pages that are on the disk can be taken at once.
            mapped = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        tensor.set_(
            mapped.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def _is_new(value: object) -> bool:
    """Whether it is large, and nothing else has its memory."""
    if type(value) is not Tensor or value.requires_grad or value.is_nested or value.is_quantized:
        return False
    if not (value.is_cpu and value.layout == torch.strided and value.nbytes >= LEAST_BYTES):
        return False
    return value._base is None and value.untyped_storage().resizable() and not has_aliases(value)
