"""Calls of kernels, written out so that one native call makes many of them.

A row is [kernel, parallel, waits, the tensors' addresses, the sizes, the tensors' strides]. A step
waits for all threads to finish the one before, unless one thread does both.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

ENTRY = "accel_run"
FIXED_COLUMNS = 3

# The address of a tensor's first element, and its (batch, row) strides.
Operand = tuple[int, Sequence[int]]


def kernel_number(symbol: str) -> int:
    return int(symbol.rpartition("_")[2], 16)


@functools.cache
def _parallel() -> Callable[[int, int, int, int], None]:
    """From the OpenMP library that PyTorch has loaded. Intel's and LLVM's have GNU's names too."""
    address, count = ctypes.c_void_p, ctypes.c_uint
    kind = ctypes.CFUNCTYPE(None, address, address, count, count)
    return kind(("GOMP_parallel", ctypes.CDLL(None)))


class Table:
    """It holds only addresses, so its owner must keep the memory and the machine code alive."""

    def __init__(self, entry: int, calls: Sequence[tuple[Mapping[str, Any], int]]) -> None:
        """`calls` has each kernel's launch and how many tensors it takes."""
        self._entry, self._launches = entry, [launch for launch, _ in calls]
        width = max(len(launch["numbers"]) + 3 * tensors for launch, tensors in calls)
        self._rows = np.zeros((len(calls), FIXED_COLUMNS + width), np.int64)
        self.cells = self._rows.reshape(-1).data

    def write(self, row: int, operands: Sequence[Operand]) -> None:
        launch = self._launches[row]
        waits = launch["parallel"] or self._launches[row - 1]["parallel"]
        values = [
            *(kernel_number(launch["symbol"]), launch["parallel"], waits),
            *(address for address, _ in operands),
            *launch["numbers"],
            *(stride for _, strides in operands for stride in strides),
        ]
        self._rows[row, : len(values)] = values

    def cell(self, row: int, operand: int) -> int:
        """Where an operand's address is in `cells`."""
        return row * self._rows.shape[1] + FIXED_COLUMNS + operand

    def bind(self, rows: range, scratch: int, workers: int) -> Callable[[], None]:
        """The scratch memory must hold each launch's "scratch" floats for each worker."""
        first = self._rows[rows.start].ctypes.data
        header = (ctypes.c_int64 * 4)(first, len(rows), self._rows.strides[0], scratch)
        threads = workers if any(self._launches[row]["parallel"] for row in rows) else 1
        return functools.partial(_parallel(), self._entry, header, threads, 0)  # type: ignore[arg-type]
