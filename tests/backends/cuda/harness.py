"""Builds and plans for an RTX 3070, through the protocol alone."""

import copy
from typing import Any

import torch
from accel_backends.tvm.runtime.plan import Plan
from torch import Tensor, nn

from tests.backends.tvm.harness import (
    TOLERANCE,
    BuildContext,
    Built,
    Harness,
    capture,
    compiler_for,
    eager,
    error,
)

RTX_3070, T4, H100 = "nvidia/geforce-rtx-3070", "nvidia/nvidia-t4", "nvidia/nvidia-h100"
# bf16 keeps three bits fewer than fp16.
BF16_TOLERANCE = 8 * TOLERANCE["auto"]


def gpu_compiler(precision: str = "auto", target: str = RTX_3070, **options: Any) -> Any:
    return compiler_for(precision, target, **options)


def in_fp32(module: nn.Module, *inputs: Tensor) -> list[Tensor]:
    widened = (x.float() if x.is_floating_point() else x for x in inputs)
    return eager(copy.deepcopy(module).float(), *widened)


def check(
    harness: Harness, module: nn.Module, *inputs: Tensor, precision: str = "auto", **options: Any
) -> Built:
    """Build, run, and hold the results to those of eager fp32."""
    built = harness.build(module, *inputs, compiler=gpu_compiler(precision, **options))
    for actual, expected in zip(built(*inputs), in_fp32(module, *inputs), strict=True):
        assert actual.shape == expected.shape
        assert error(actual, expected) <= (
            BF16_TOLERANCE if actual.dtype == torch.bfloat16 else TOLERANCE[precision]
        )
    return built


def plan_of(module: nn.Module, *inputs: Tensor, **settings: Any) -> tuple[Plan, Any]:
    """The plan and its state. This needs no NVRTC."""
    return gpu_compiler(**settings).plan(BuildContext(capture(module, inputs)[0], None))


def randn_fp16(*shape: int) -> Tensor:
    return torch.randn(shape).half()
