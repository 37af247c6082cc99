"""After planning: give the copies of floats a kernel, so that CUDA graphs can hold them."""

from __future__ import annotations

import math
from dataclasses import replace

from accel.errors import UnsupportedError

from ...graph.state import BuildState
from ...runtime.plan import Plan, Step
from ..kernels.copy import copy
from ..kernels.launch import MAX_ELEMENTS
from ..kernels.thread import BYTES

# Copies of lower rank are padded to this, and share a kernel.
RANK = 4


def _lowered(plan: Plan, step: Step, state: BuildState) -> Step:
    if step.op not in ("copy", "astype") or not math.prod(step.out.shape):
        return step
    views = step.args[0], step.out
    source, target = (plan.buffers[view.buffer] for view in views)
    if source.kind == "fixed" or not {source.dtype, target.dtype} <= BYTES.keys():
        return step
    axes = zip(step.out.shape, *(view.steps for view in views), strict=True)
    # In the order of the result's memory, so that neighbouring threads write together.
    long = sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[2])
    shape, reads, writes = zip(*[(1, 0, 0)] * (RANK - len(long)), *long, strict=True)
    attrs = state.register(copy(shape, reads, writes, [source.dtype, target.dtype]))
    args = [replace(views[0], shape=shape, strides=reads)]
    return Step("kernel", attrs, args, replace(views[1], shape=shape, strides=writes))


def run(plan: Plan, state: BuildState) -> Plan:
    sizes = [buffer.size for buffer in plan.buffers if buffer.kind != "fixed"]
    sizes += [s.attrs["blocks"] * s.attrs["threads"] for s in plan.steps if "blocks" in s.attrs]
    if max(sizes, default=0) > MAX_ELEMENTS:
        raise UnsupportedError(
            "one of its tensors has 2**31 elements, too many for our GPU kernels"
        )
    return replace(plan, steps=[_lowered(plan, step, state) for step in plan.steps])
