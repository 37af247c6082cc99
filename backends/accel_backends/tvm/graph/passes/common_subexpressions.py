"""Compute once what the converters write for each layer, such as an attention mask's bias."""

import tvm
from tvm import relax

from ...cpu.state import CpuState


def run(module: tvm.IRModule, state: CpuState) -> tvm.IRModule:
    module = relax.transform.EliminateCommonSubexpr(call_only=True)(module)
    return relax.transform.CanonicalizeBindings()(module)
