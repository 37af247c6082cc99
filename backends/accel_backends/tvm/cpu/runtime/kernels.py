"""A build's machine code, and TVM's thread pool, on which its generated kernels run."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

from ...tir import objects
from .table import ENTRY

LIBRARY = "kernels" + objects.SUFFIX
# How often an idle worker yields before it sleeps. TVM's 300,000 would take a core from PyTorch
# long after each call; this bridges the gap between two kernels.
SPIN_COUNT = "2000"
_SPIN_VARIABLE = "TVM_THREAD_POOL_SPIN_COUNT"
_SHARE_ALL_CORES = -3

_pool = threading.local()


class Kernels:
    def __init__(self, library: Path) -> None:
        self._module = objects.load(library)
        self.entry: int = self._module[ENTRY]()

    def run_generated(self, launch: Mapping[str, Any], tensors: Sequence[torch.Tensor]) -> None:
        """A kernel that meta-schedule wrote has its own parallel loops, on TVM's threads."""
        unused = (torch.empty(1, dtype=each, device="cpu") for each in (torch.float32, torch.int64))
        arguments = map(tvm_ffi.from_dlpack, (*(each.detach() for each in tensors), *unused))
        self._module[launch["symbol"]](*arguments, _tvm_threads())


def _tvm_threads() -> int:
    """Size the calling thread's pool as `torch.get_num_threads()` says, and return that size."""
    cores = sorted(os.sched_getaffinity(0))
    workers = min(torch.get_num_threads(), len(cores))
    if getattr(_pool, "workers", None) != workers:
        chosen = _SPIN_VARIABLE in os.environ
        os.environ.setdefault(_SPIN_VARIABLE, SPIN_COUNT)
        try:
            configure = tvm_ffi.get_global_func("runtime.config_threadpool")
            configure(_SHARE_ALL_CORES, workers, [str(core) for core in cores])
        finally:
            if not chosen:
                del os.environ[_SPIN_VARIABLE]
        _pool.workers = workers
    return workers
