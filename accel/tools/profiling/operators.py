"""What the profiler's record of one of PyTorch's operators says about its work."""

from __future__ import annotations

from typing import Any

from accel import flops

_ARITHMETIC = {"float": "fp32", "double": "fp64", "c10::Half": "fp16", "c10::BFloat16": "bf16"}


def flops_of(event: Any) -> int:
    if event.name() not in flops.FORMULAS:  # Reading an event's inputs is slow.
        return 0
    return flops.of_shapes(event.name(), event.shapes(), event.concrete_inputs())


def shapes_of(event: Any) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in event.shapes() if shape and all(shape))


def arithmetic_of(event: Any) -> str:
    return _ARITHMETIC.get(next(iter(event.dtypes()), ""), "")
