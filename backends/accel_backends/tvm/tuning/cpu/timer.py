"""Times one run of a kernel, with the caches as it finds them."""

from collections.abc import Iterable
from pathlib import Path

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as ir
from tvm.tirx import transform

from ...cpu.kernels.generated import Generated
from ...cpu.kernels.launch import Launch
from ...tir import native
from ...tir.builder import index, when
from .. import timers


def write(launches: Iterable[Launch], path: Path) -> list[Path]:
    """Object files with a `timed_<symbol>` for each, which takes the kernel's tensors."""
    library, wrappers = native.Library(), {}
    for launch in launches:
        if not isinstance(launch.kernel, Generated):
            wrappers[launch.symbol] = _on_tvms_threads(launch)
        with timers.timed(library, launch.symbol) as frame:
            start = timers.now()
            given = frame.handle, frame.arguments, frame.count, frame.result
            status = native.call(timers.PREFIX + launch.symbol, *given)
            frame.give(timers.now() - start)
            with when(status != 0):
                timers.fail()
    target, packed = tvm.target.Target(native.ANY_X86, native.ANY_X86), path.with_suffix(".tvm.o")
    passes = transform.MakePackedAPI(), transform.LowerTVMBuiltin()
    native.lower(wrappers, target, *passes).write_to_file(str(packed), "o")
    return [library.write(path), packed]


def _on_tvms_threads(launch: Launch) -> tirx.PrimFunc:
    """A template as a function of TVM's, since an RPC server lacks PyTorch's threads."""
    with IRBuilder() as builder, ir.prim_func(s_tir=True):
        ir.func_attr({"global_symbol": launch.symbol})
        tensors = [
            ir.arg(name, ir.buffer((tirx.Var(f"{name}_extent", "int64"),), dtype, align=4))
            for name, dtype in launch.pointers.items()
        ]
        workers = ir.arg("workers", tirx.Var("workers", "int64"))
        with ir.parallel(index(0), workers) as worker:
            native.call(launch.symbol, *map(native.address_of, tensors), worker, workers)
    return builder.get()
