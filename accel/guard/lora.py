"""Adapters. A plain LoRA is folded into its layer's weight as W + sBA, so it changes no graph."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from accel.errors import UnsupportedError
from accel.guard import origins, weight_norm

_FOLDABLE = (nn.Linear, nn.Conv1d, nn.Conv2d)


@dataclass(frozen=True)
class Adapter:
    """One active LoRA on one layer."""

    down: torch.Tensor
    up: torch.Tensor
    scalings: dict[str, float]
    name: str

    @property
    def scale(self) -> float:
        # Rounded, since diffusers multiplies and divides it around each call and it drifts.
        return float(np.float32(self.scalings[self.name]))


def is_tuner(module: nn.Module) -> bool:
    return origins.package_of(type(module)) == "peft" and "base_layer" in module._modules


def may_fold_within(module: nn.Module) -> bool:
    """Only in known libraries. Other code may read a layer's weight or change its scale unseen."""
    package = origins.package_of(type(module))
    return package in ("diffusers", "transformers") or isinstance(module, nn.ModuleList)


def foldable_adapters(layer: Any) -> list[Adapter] | None:
    """The adapters that a PEFT layer applies, or None unless they are all plain LoRAs."""
    if type(layer).__module__ != "peft.tuners.lora.layer":
        return None
    if getattr(type(layer).forward, "__globals__", {}).get("__name__") != type(layer).__module__:
        return None  # It has been patched.
    base = layer.base_layer
    if type(base) not in _FOLDABLE or getattr(base, "groups", 1) != 1:
        return None
    if any(map(weight_norm.hooks, layer.modules())):
        return None
    if layer.disable_adapters and layer.merged:
        raise UnsupportedError("its LoRA is fused and disabled, so PEFT is about to unfuse it")
    if layer.disable_adapters or layer.merged:
        return []
    adapters = []
    for name in filter(layer.lora_A.__contains__, layer.active_adapters):
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        plain = name not in layer.lora_variant and type(down) is type(up) is type(base)
        if not plain or up.bias is not None or (dropout.training and getattr(dropout, "p", 0)):
            return None
        if getattr(base, "padding_mode", "zeros") != "zeros" or any(
            getattr(down, part, None) != getattr(base, part, None) for part in _GEOMETRY
        ):
            return None
        adapters.append(Adapter(down.weight, up.weight, layer.scaling, name))
    return adapters


_GEOMETRY = ("kernel_size", "stride", "padding", "dilation")


def fold(weight: torch.Tensor, adapters: tuple[Adapter, ...], scales: list[float]) -> torch.Tensor:
    """In at least fp32, where a small update is not rounded away."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    folded = weight.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    for adapter, scale in zip(adapters, scales, strict=True):
        up, down = (part.detach().to(dtype).flatten(1) for part in (adapter.up, adapter.down))
        folded.view(len(folded), -1).addmm_(up, down, alpha=scale)
    return folded


def scale_attribute(module: nn.Module) -> str | None:
    """Where an adapter that is not folded keeps its strength, which becomes a run-time input."""
    if is_tuner(module) and isinstance(vars(module).get("scaling"), dict):
        return "scaling"
    is_ip_adapter = "IPAdapter" in type(module).__name__ and "Processor" in type(module).__name__
    return "scale" if is_ip_adapter and "scale" in vars(module) else None


def split_scale(module: nn.Module, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Take out `cross_attention_kwargs={"scale": s}`, to be applied as `forward` would."""
    name = _scale_argument(type(module).forward)
    if not (name and isinstance(given := kwargs.get(name), dict) and "scale" in given):
        return 1, kwargs
    from diffusers.utils import USE_PEFT_BACKEND

    scale = given["scale"] if USE_PEFT_BACKEND else 1
    if not isinstance(scale, int | float | np.number):
        raise UnsupportedError(f'the "scale" in {name} is not a number')
    return scale, kwargs | {name: {key: given[key] for key in given if key != "scale"} or None}


def apply_scale(module: nn.Module, scale: Any) -> None:
    if scale != 1:
        from diffusers.utils import scale_lora_layers

        scale_lora_layers(module, scale)


def remove_scale(module: nn.Module, scale: Any) -> None:
    if scale != 1:
        from diffusers.utils import unscale_lora_layers

        unscale_lora_layers(module, scale)


def has_unapplied_scale(arguments: tuple[Any, ...]) -> bool:
    return any(isinstance(argument, dict) and "scale" in argument for argument in arguments)


@functools.cache
def _scale_argument(forward: Any) -> str | None:
    wrapper = origins.wrapper_from("apply_lora_scale", forward)
    return inspect.getclosurevars(wrapper).nonlocals["kwargs_name"] if wrapper else None
