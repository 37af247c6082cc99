"""`torch.compile` with frozen weights, in bf16 where the processor has it."""

from __future__ import annotations

from typing import Any

import torch
import torch._inductor.config
from torch.utils._pytree import tree_map_only

from accel.machine import has_bf16
from benchmarks.contenders.bf16 import in_bf16
from benchmarks.contenders.swap import Forward


def convert(module: torch.nn.Module) -> Forward:
    torch._inductor.config.freezing = True
    return in_bf16(module, _compile) if has_bf16() else _compile(module)


def _compile(module: torch.nn.Module) -> Forward:
    compiled = torch.compile(module.forward, dynamic=False)
    stance = "default"

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal stance
        # Strides change from step to step once the UNet answers in channels-last.
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.contiguous, (args, kwargs))
        with torch.compiler.set_stance(stance):
            result = compiled(*args, **kwargs)
        # A second compilation would be timed as part of the picture, so make it an error.
        stance = "fail_on_recompile"
        return result

    return call
