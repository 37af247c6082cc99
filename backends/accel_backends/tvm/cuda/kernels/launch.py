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
# What every GPU gives a block without being asked.
MAX_SHARED_BYTES = 48 * 1024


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
        return super().attrs | grid | {"schedule": schedule}

    def function(self) -> tirx.PrimFunc:
        """Write `symbol(*tensors, *sizes, *strides)`, with two strides for each tensor."""

        # Values pass as bits, which spares nvcc its slow headers for 16-bit floats.
        bits = {name: f"uint{8 * BYTES[dtype]}" for name, dtype in self.dtypes.items()}

        def number(name: str) -> Any:
            return ir.arg(name, tirx.Var(name, "int32"))

        with IRBuilder() as builder, ir.prim_func(s_tir=True):
            convention = int(tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH)
            ir.func_attr({"global_symbol": self.symbol, "calling_conv": convention})
            addresses = {name: ir.arg(name, pointer(name, bits[name])) for name in bits}
            sizes = SimpleNamespace(**{name: number(name) for name in self.sizes})
            strides = {name: (number(f"{name}_batch"), number(f"{name}_row")) for name in bits}
            tensors = {}
            for name, dtype in self.dtypes.items():
                buffer = ir.decl_buffer((MAX_ELEMENTS,), bits[name], data=addresses[name])
                tensors[name] = Tensor(Pointer(buffer, dtype, 0), *strides[name])
            with (
                ir.launch_thread("blockIdx.x", MAX_ELEMENTS // self.kernel.threads) as block,
                ir.launch_thread("threadIdx.x", self.kernel.threads) as thread,
            ):
                self.kernel.emit(Thread(tensors, sizes, block, thread, self.kernel.threads))
        return builder.get()
