"""A library with which TVM's runtime times one of our kernels.

Builds launch kernels from Python, but an RPC server has only TVM. So a trial holds the very image
that a build would, behind `timed_<symbol>(blocks, threads, *tensors, *integers)`.
"""

from pathlib import Path

import tvm
from tvm import tirx
from tvm.script.ir_builder import tirx as ir
from tvm.support import cc

from ...cuda.kernels.launch import Launch
from ...cuda.runtime.image import ptx_of
from ...tir.builder import Expr, index, loop, when
from ...tir.native import Library, address_of, call, memory_at, words
from .. import timers

DRIVER = "libcuda.so.1"
LAUNCHES = 8
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # A function's attribute, as cuda.h numbers it.
# TVM passes a tensor either bare or as an object, in which it follows a header.
BARE_TENSOR, OBJECT_HEADER = 7, 24


def _driver(name: str, *args: Expr) -> None:
    status = call(name, *args)
    with when(status != 0):
        text = words(1)
        call("cuGetErrorName", status, address_of(text))
        message = tirx.reinterpret("handle", text[0])
        ir.evaluate(tirx.call_extern("", "TVMFFIErrorSetRaisedFromCStr", "RuntimeError", message))
        timers.fail()


def _embedded(image: bytes) -> Expr:
    """TensorIR's only constant arrays are text, so each byte is spelt as two letters."""
    text = "".join(chr(64 + half) for byte in image for half in divmod(byte, 16))
    letters = memory_at(tvm.ir.StringImm(text), len(text), "uint8")
    start = address_of(words(len(image) // 8 + 1))
    data = memory_at(start, len(image), "uint8")
    with loop(len(image)) as at:
        high, low = (tirx.Cast("int32", letters[2 * at + i]) - 64 for i in (0, 1))
        ir.buffer_store(data, tirx.Cast("uint8", 16 * high + low), [at])
    return start


def _parameters(given: Expr, tensors: int, count: int) -> Expr:
    """Each argument's address. A DLTensor starts with its data pointer, as a kernel wants."""
    values, addresses = memory_at(given, 2 * count), words(count)
    for i in range(count):
        is_bare = tirx.EQ(tirx.Cast("int32", values[2 * i]), BARE_TENSOR)
        tensor = values[2 * i + 1] + tirx.Select(is_bare, index(0), index(OBJECT_HEADER))
        ir.buffer_store(addresses, tensor if i < tensors else address_of(values, 2 * i + 1), [i])
    return address_of(addresses)


def write(launch: Launch, image: bytes, path: Path) -> None:
    library, null, symbol, shared = Library(), index(0), launch.symbol, launch.shared_bytes
    tensors = len(launch.dtypes) + bool(launch.scratch_bytes)
    integers = len(launch.sizes) + 2 * len(launch.dtypes)
    with timers.timed(library, symbol) as frame:
        module, kernel, grid = words(1), words(1), memory_at(frame.arguments, 4)
        parameters = _parameters(frame.arguments + 32, tensors, tensors + integers)
        data = _embedded(image)
        with when(call("cuModuleLoadData", address_of(module), data) != 0):  # A later generation.
            _driver("cuModuleLoadData", address_of(module), data + len(image) - len(ptx_of(image)))
        _driver("cuModuleGetFunction", address_of(kernel), module[0], symbol)
        _driver("cuFuncSetAttribute", kernel[0], MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)

        def run(times: int) -> Expr:
            blocks, threads = (tirx.Cast("int32", grid[at]) for at in (1, 3))
            with loop(times):
                shape = blocks, 1, 1, threads, 1, 1
                _driver("cuLaunchKernel", kernel[0], *shape, shared, null, parameters, null)
            _driver("cuStreamSynchronize", null)
            return timers.now()

        start = run(1)
        frame.give((run(LAUNCHES) - start) / LAUNCHES)
        _driver("cuModuleUnload", module[0])
    code, stub = str(library.write(path.with_suffix(".o"))), str(path.with_suffix(".stub"))
    # This machine may have no driver to link against, so a stub with its name stands in.
    cc.create_shared(stub, [code], [f"-Wl,-soname,{DRIVER}"], cc="cc")
    cc.create_shared(str(path), [code], ["-Wl,--no-as-needed", stub], cc="cc")
