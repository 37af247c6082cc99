"""Compute each distinct expression once, such as the time embedding's activation."""

import tvm
from tvm import relax

from ..state import BuildState


def run(module: tvm.IRModule, state: BuildState) -> tvm.IRModule:
    module = relax.transform.EliminateCommonSubexpr(call_only=True)(module)
    return relax.transform.CanonicalizeBindings()(module)
