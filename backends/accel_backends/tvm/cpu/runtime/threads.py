"""Keeps TVM's thread pool, on which generated kernels run, in step with PyTorch's."""

import os
import threading

import torch
import tvm_ffi

# How often an idle worker yields before it sleeps. TVM's 300,000 would take a core from PyTorch
# long after each call; this bridges the gap between two kernels.
SPIN_COUNT = "2000"
_SPIN_VARIABLE = "TVM_THREAD_POOL_SPIN_COUNT"
_SHARE_ALL_CORES = -3

_pool = threading.local()


def worker_count() -> int:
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
