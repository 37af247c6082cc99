"""Compute once what the converters write for each layer, such as an attention mask's bias."""

import tvm
from tvm import relax

from ..state import BuildState


def run(module: tvm.IRModule, state: BuildState) -> tvm.IRModule:
    module = relax.transform.EliminateCommonSubexpr(call_only=True)(module)
    return relax.transform.CanonicalizeBindings()(module)
