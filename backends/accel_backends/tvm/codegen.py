"""From kernels to machine code."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm.tirx import transform

from accel.errors import AccelError

from .isa import InstructionSet
from .kernels.launch import Launch


def compile_kernel(launch: Launch, isa: InstructionSet) -> tvm.runtime.Module:
    """The templates are already scheduled and flat, so they skip most of TVM's lowering."""
    # Without this tuning flag LLVM splits each vpdpwssd into a multiplication and an addition.
    features = [f"+{feature}" for feature in (*sorted(isa.features), "fast-dpwssd")]
    description = {"mtriple": "x86_64-unknown-linux-gnu", "mcpu": "x86-64", "mattr": features}
    target = tvm.target.Target({"kind": "llvm", **description})
    module = tvm.IRModule({launch.symbol: launch.function(isa)})
    for lower in (
        transform.BindTarget(target.with_host(target)),
        transform.FlattenBuffer(),
        transform.MakePackedAPI(),
        transform.LowerTVMBuiltin(),
        transform.LowerIntrin(),
    ):
        module = lower(module)
    return tvm.get_global_func("target.build.llvm")(module, target)


def link(objects: Sequence[Path], library: Path) -> None:
    paths = [str(path.absolute()) for path in (library, *objects)]
    command = ["cc", "-shared", "-fPIC", "-o", *paths]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise AccelError(
            f"Linking the kernels failed: {result.stderr.strip()} Check that `cc` works and that "
            f"there is room in {library.parent}."
        )
