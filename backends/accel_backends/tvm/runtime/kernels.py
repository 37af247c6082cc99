"""A build's machine code, and how its kernels take their arguments."""

import functools
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

# Memory from a tensor's first element on, and its (batch, row) strides.
Operand = tuple[torch.Tensor, Sequence[int]]


class Kernels:
    def __init__(self, library: Path) -> None:
        # Load a private copy: a library that changes on disk while mapped crashes the process.
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copy(library, folder)
            self._module = tvm_ffi.load_module(copy, keep_module_alive=False)

    def bind(
        self,
        launch: Mapping[str, Any],
        operands: Sequence[Operand],
        scratch: torch.Tensor,
        workers: int,
    ) -> Callable[[], object]:
        """Return the call. `scratch` must hold `launch["scratch"]` floats for each worker."""
        workers = workers if launch["parallel"] else 1
        numbers = launch["numbers"] + [stride for _, strides in operands for stride in strides]
        tensors = [*(flat for flat, _ in operands), scratch, torch.tensor(numbers, device="cpu")]
        kernel = self._module[launch["symbol"]]
        return functools.partial(kernel, *map(tvm_ffi.from_dlpack, tensors), workers)
