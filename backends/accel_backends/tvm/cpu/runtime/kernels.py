"""A build's machine code."""

import _ctypes
import ctypes
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

from .table import ENTRY
from .threads import worker_count


class Kernels:
    def __init__(self, library: Path) -> None:
        # Load a private copy: a library that changes on disk while mapped crashes the process.
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copy(library, folder)
            self._module = tvm_ffi.load_module(copy, keep_module_alive=False)
            same = ctypes.CDLL(copy)
        self.entry: int = ctypes.cast(same[ENTRY], ctypes.c_void_p).value or 0
        _ctypes.dlclose(same._handle)  # The module keeps it loaded.

    def run_generated(self, launch: Mapping[str, Any], tensors: Sequence[torch.Tensor]) -> None:
        """A kernel that meta-schedule wrote has its own parallel loops, on TVM's threads."""
        unused = (torch.empty(1, dtype=each, device="cpu") for each in (torch.float32, torch.int64))
        arguments = map(tvm_ffi.from_dlpack, (*(each.detach() for each in tensors), *unused))
        self._module[launch["symbol"]](*arguments, worker_count())
