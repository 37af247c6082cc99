"""A libcuda.so.1 that only looks functions up. It finds their addresses in the environment."""

from pathlib import Path

from accel_backends.tvm.tir import native
from accel_backends.tvm.tir.builder import let, when
from tvm import tirx
from tvm.script.ir_builder import tirx as ir
from tvm.support import cc

NAME = "libcuda.so.1"


def write(folder: Path) -> Path:
    library = native.Library()
    with library.function("cuGetProcAddress_v2", {"name": "int64", "out": "int64"}) as (name, out):
        text = let(tirx.call_extern("int64", "getenv", name))
        with when(text != 0):
            ir.buffer_store(native.memory_at(out, 1), tirx.call_extern("int64", "atol", text), [0])
    code = library.write(folder / "stub.o")
    cc.create_shared(str(folder / NAME), [str(code)], [f"-Wl,-soname,{NAME}"], cc="cc")
    code.unlink()
    return folder / NAME
