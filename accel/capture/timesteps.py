"""Lets one build serve integer and fractional timesteps, as tensors or Python numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# diffusers models whose sinusoidal embedding starts by converting the timestep, their second
# argument, to fp32; and what each first does to a Python number.
_READS_A_NUMBER_AS: dict[str, Callable[[float], float]] = {
    "ControlNetModel": float,
    "UNet2DConditionModel": float,
    "UNet2DModel": int,
}


def with_float_timestep(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    cls = type(module)
    read = _READS_A_NUMBER_AS.get(cls.__name__)
    if not (
        read
        and cls.__module__.startswith("diffusers.")
        and type(module._modules.get("time_proj")).__name__ == "Timesteps"
    ):
        return args, kwargs

    def convert(timestep: Any) -> Any:
        if isinstance(timestep, int | float):
            return torch.tensor(read(timestep), dtype=torch.float32, device="cpu")
        return timestep.float() if isinstance(timestep, torch.Tensor) else timestep

    if len(args) > 1:
        return (args[0], convert(args[1]), *args[2:]), kwargs
    if "timestep" in kwargs:
        return args, kwargs | {"timestep": convert(kwargs["timestep"])}
    return args, kwargs
