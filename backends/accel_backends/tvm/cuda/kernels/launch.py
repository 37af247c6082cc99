"""A kernel, one launch of it, and the TensorIR function that carries its arguments."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as ir

from ...tir.builder import Tensor
from ...tir.launch import BaseLaunch
from ...tir.native import pointer
from .thread import BYTES, Pointer, Thread

# Indices are 32-bit, and the last block may count past the end.
MAX_ELEMENTS = 2**31 - 2**16
# What every GPU gives a block without being asked, and what all since the A100 give when asked.
MAX_STATIC_BYTES, MAX_DYNAMIC_BYTES = 48 * 1024, 99 * 1024
# The first generation with asynchronous copies, TF32 and bf16, which our products need.
AMPERE = 80


class Kernel(Protocol):
    """A frozen dataclass. Its fields and the tensors' dtypes decide the machine code."""

    @property
    def threads(self) -> int: ...

    def emit(self, thread: Thread) -> None: ...


@dataclass(frozen=True)
class Launch(BaseLaunch):
    """`dtypes` names the kernel's tensors in order. The last is its result, "out"."""

    kernel: Kernel
    dtypes: dict[str, str]
    shape: tuple[int, ...]
    sizes: dict[str, int]
    blocks: int
    flops: int = 0
    shared_bytes: int = 0  # Of dynamic shared memory.
    scratch_bytes: int = 0  # Unless it is 0, the address of so much memory follows the tensors'.

    @property
    def code_key(self) -> object:
        return self.kernel, self.dtypes

    @property
    def dtype(self) -> str:
        return self.dtypes["out"]

    @property
    def attrs(self) -> dict[str, Any]:
        grid = {"blocks": self.blocks, "threads": self.kernel.threads}
        schedule = "{blocks} blocks of {threads} threads".format(**grid)
        memory = {"shared_bytes": self.shared_bytes, "scratch_bytes": self.scratch_bytes}
        return super().attrs | grid | memory | {"schedule": schedule}

    def function(self, capability: int) -> tirx.PrimFunc:
        """Write `symbol(*tensors, *sizes, *strides)`, with two strides for each tensor."""

        # Values pass as bits, since NVRTC comes without the headers for 16-bit floats.
        bits = {name: f"uint{8 * BYTES[dtype]}" for name, dtype in self.dtypes.items()}
        bits |= {"scratch": "uint32"} if self.scratch_bytes else {}

        def number(name: str) -> Any:
            return ir.arg(name, tirx.Var(name, "int32"))

        with IRBuilder() as builder, ir.prim_func(s_tir=True):
            convention = int(tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH)
            ir.func_attr({"global_symbol": self.symbol, "calling_conv": convention})
            addresses = {name: ir.arg(name, pointer(name, bits[name])) for name in bits}
            sizes = SimpleNamespace(**{name: number(name) for name in self.sizes})
            strides = {x: (number(f"{x}_batch"), number(f"{x}_row")) for x in self.dtypes}

            def start(name: str, dtype: str) -> Pointer:
                buffer = ir.decl_buffer((MAX_ELEMENTS,), bits[name], data=addresses[name])
                return Pointer(buffer, dtype, 0, capability >= AMPERE)

            tensors = {x: Tensor(start(x, dtype), *strides[x]) for x, dtype in self.dtypes.items()}
            scratch = start("scratch", "float32") if self.scratch_bytes else None
            with (
                ir.launch_thread("blockIdx.x", MAX_ELEMENTS // self.kernel.threads) as block,
                ir.launch_thread("threadIdx.x", self.kernel.threads) as thread,
            ):
                kernel = self.kernel
                kernel.emit(Thread(tensors, sizes, block, thread, kernel.threads, scratch))
        return builder.get()
