"""While memory is planned: give the large copies a kernel, if they have three axes at most."""

import math
from dataclasses import replace
from typing import NamedTuple

from ...runtime.plan import Step, View
from ..kernels.formula import Formula
from ..kernels.pointwise import pointwise
from ..kernels.transpose import transpose
from ..state import CpuState

# A smaller copy stays in the cache, and is not worth compiling a kernel for.
MIN_VALUES = 2**17


class _Axis(NamedTuple):
    size: int
    read: int
    write: int


def _joined_axes(source: View, target: View) -> list[_Axis]:
    """The target's innermost comes first. Those that are adjacent on both sides count as one."""
    every = map(_Axis, target.shape, source.strides, target.strides)
    axes: list[_Axis] = []
    for axis in sorted((each for each in every if each.size > 1), key=lambda each: each.write):
        if axes and axis[1:] == tuple(axes[-1].size * step for step in axes[-1][1:]):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        else:
            axes.append(axis)
    return axes


def _strided(state: CpuState, source: View, target: View, axes: list[_Axis]) -> Step:
    shape, reads, writes = zip(*[_Axis(1, 0, 0)] * (3 - len(axes)), *axes, strict=True)
    launch = pointwise(state.isa, Formula("x", (("operand", 0, True, True),)), shape)
    x, out = (
        replace(source, shape=shape, strides=reads),
        replace(target, shape=shape, strides=writes),
    )
    return Step("kernel", state.register(launch) | {"parallel": True}, [x], out)


def lowered(state: CpuState, source: View, target: View) -> Step | None:
    """For views of fp32 values."""
    if math.prod(target.shape) < MIN_VALUES:
        return None
    rows, *others = _joined_axes(source, target)
    if len(others) in (1, 2) and (rows.read, rows.write) == (1, 1):
        return _strided(state, source, target, [*others[::-1], rows])
    if len(others) not in (1, 2):
        return None
    columns, batch, *_ = *sorted(others, key=lambda axis: axis.read != 1), _Axis(1, 0, 0)
    if (rows.write, columns.read) != (1, 1) or min(rows.size, columns.size) < state.isa.lanes:
        return None
    launch = transpose(batch.size, rows.size, columns.size)
    x = replace(
        source, shape=(batch.size, rows.size, columns.size), strides=(batch.read, rows.read, 1)
    )
    out = replace(target, shape=launch.shape, strides=(batch.write, columns.write, 1))
    return Step("kernel", state.register(launch) | {"parallel": True}, [x], out)
