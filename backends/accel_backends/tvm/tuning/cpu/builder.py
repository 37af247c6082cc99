"""Compiles generated kernels. This is the code of the building processes."""

from typing import Any

from ...cpu import codegen
from ...cpu.isa import INSTRUCTION_SETS
from ...cpu.kernels.generated import Anchor, Generated


def build(anchor: dict[str, Any], trace: str, symbol: str, isa_name: str, path: str) -> None:
    isa = next(isa for isa in INSTRUCTION_SETS if isa.name == isa_name)
    kernel = Generated(Anchor(**anchor), trace)
    codegen.compile_generated(kernel, symbol, isa).write_to_file(path, "o")
