"""From kernels to machine code."""

import json
from pathlib import Path

import tvm

from ..tir import traces
from ..tir.native import Library
from .isa import InstructionSet
from .kernels.generated import Generated, with_our_arguments
from .kernels.launch import Launch


def llvm_target(isa: InstructionSet, cores: int = 1) -> tvm.target.Target:
    # Every processor with AVX2 has popcnt. Without the tuning flag LLVM splits each vpdpwssd into a
    # multiplication and an addition.
    features = [f"+{feature}" for feature in (*sorted(isa.features), "popcnt", "fast-dpwssd")]
    description = {"mtriple": "x86_64-unknown-linux-gnu", "mcpu": "x86-64", "mattr": features}
    return tvm.target.Target({"kind": "llvm", "num-cores": cores, **description})


def compile_kernel(launch: Launch, isa: InstructionSet, path: Path) -> None:
    if isinstance(launch.kernel, Generated):
        schedule = traces.replay(launch.kernel.anchor.function(), json.loads(launch.kernel.trace))
        function = with_our_arguments(schedule.mod["main"], launch.symbol)
        tvm.tirx.build(function, llvm_target(isa), pipeline="s_tir").write_to_file(str(path), "o")
    else:
        library = Library(llvm_target(isa))
        launch.emit(library, isa)
        library.write(path)
