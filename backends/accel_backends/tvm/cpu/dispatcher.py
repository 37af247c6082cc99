"""The function of a build that runs a list of its kernels, on the threads of PyTorch's OpenMP pool.

With a pool of its own, each pool's idle threads would spin for milliseconds on the other's cores.
`runtime/table.py` describes what it reads.
"""

from collections.abc import Iterable
from pathlib import Path

from tvm import tirx

from ..tir import native
from ..tir.builder import index, let, loop, when
from .kernels.launch import Launch
from .runtime.table import ENTRY, FIXED_COLUMNS, kernel_number

_ANY_LENGTH = 2**20


def write(launches: Iterable[Launch], path: Path) -> Path:
    library = native.Library()
    with library.function(ENTRY, {"header": "int64"}) as (address,):
        header = native.memory_at(address, 4)
        first, count, stride, scratch = (let(header[i]) for i in range(4))
        thread, threads = (
            tirx.Cast("int64", native.call(name))
            for name in ("omp_get_thread_num", "omp_get_num_threads")
        )
        with loop(count) as step:
            row = native.memory_at(first + step * stride, _ANY_LENGTH)
            kernel, parallel, waits = (let(row[i]) for i in range(FIXED_COLUMNS))
            with when(tirx.all(waits != 0, step > 0)):
                native.call("GOMP_barrier")
            workers = let(tirx.Select(parallel != 0, threads, index(1)))
            for launch in launches:
                with when(
                    tirx.all(kernel == index(kernel_number(launch.symbol)), thread < workers)
                ):
                    stop = FIXED_COLUMNS + len(launch.inputs) + 1
                    tensors = (row[column] for column in range(FIXED_COLUMNS, stop))
                    numbers = native.address_of(row, stop)
                    native.call(launch.symbol, *tensors, scratch, numbers, thread, workers)
    library.export_address(ENTRY)
    return library.write(path)
