"""Kernels that are compiled and loaded at once, apart from any build."""

import functools
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..tir import objects
from . import codegen, dispatcher
from .formats import Arithmetic
from .isa import InstructionSet
from .kernels.launch import Launch
from .kernels.pack_weights import pack_any
from .runtime.kernels import Kernels


def load(launches: Sequence[Launch], isas: Sequence[InstructionSet]) -> Kernels:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{launch.symbol}.o") for launch in launches]
        with ThreadPoolExecutor() as pool:
            list(pool.map(codegen.compile_kernel, launches, isas, files))
        files.append(dispatcher.write(launches, Path(folder, "entry.o")))
        return Kernels(objects.archive(files, Path(folder, "kernels")))


@functools.cache
def packer(
    isa: InstructionSet, arithmetic: Arithmetic, scheme: str | None, source: str
) -> tuple[Kernels, str]:
    """A build serves weights in any format, so it holds only the packers that read fp32."""
    launch = pack_any(isa, arithmetic, scheme, source)
    return load([launch], [isa]), launch.symbol
