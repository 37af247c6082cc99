"""Compute each distinct expression once, such as the time embedding's activation."""

import tvm
from tvm import relax

from .job import Job


def run(module: tvm.IRModule, job: Job) -> tvm.IRModule:
    module = relax.transform.EliminateCommonSubexpr(call_only=True)(module)
    return relax.transform.CanonicalizeBindings()(module)
