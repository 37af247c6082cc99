"""Finding the parts of a model that are worth compiling."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from accel.errors import AccelError

Part = TypeVar("Part")


def is_pipeline(model: object) -> bool:
    diffusers = sys.modules.get("diffusers")
    return (
        diffusers is not None
        and not isinstance(model, nn.Module)
        and isinstance(model, diffusers.DiffusionPipeline)
    )


def is_language_model(model: object) -> bool:
    """Whether it is a decoder-only transformers model that generates text, or PEFT's around one."""
    if "transformers" not in sys.modules or not isinstance(model, nn.Module):
        return False
    module = _unwrapped(model)
    return (
        any(cls.__name__ == "GenerationMixin" for cls in type(module).__mro__)
        and module.main_input_name == "input_ids"
        and not module.config.is_encoder_decoder  # type: ignore[union-attr]
    )


def is_generation(model: object, example: Mapping[str, Any]) -> bool:
    """Whether an example holds the arguments of `generate`, and not those of `forward`."""
    scores = "labels" in example or example.get("use_cache") is False
    return is_language_model(model) and not scores


def find_components(model: object) -> dict[str, nn.Module]:
    """Map attribute paths to modules. A bare module is its own component, named "model"."""
    if isinstance(model, nn.Module):
        return dict(_halves(_unwrapped(model), "")) or {"model": _unwrapped(model)}
    if not is_pipeline(model):
        raise AccelError(
            f"Expected a model, not {type(model).__name__}. Pass a loaded diffusers pipeline or a "
            "torch.nn.Module, such as the result of `DiffusionPipeline.from_pretrained(name)`."
        )
    found: dict[str, nn.Module] = {}
    for name in model.config:  # type: ignore[attr-defined]
        module = vars(model).get(name)
        if name == "safety_checker":  # It edits NumPy pictures, but its time goes into a ViT.
            name, module = f"{name}.vision_model", getattr(module, "vision_model", None)
        if isinstance(module, nn.Module):
            found |= dict(_halves(_unwrapped(module), f"{name}.")) or {name: _unwrapped(module)}
    return found


def select_components(found: dict[str, Part], names: str | Iterable[str] | None) -> dict[str, Part]:
    """Keep the named components. "vae" names both "vae.encoder" and "vae.decoder"."""
    if names is None:
        return found
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    selected: dict[str, Part] = {}
    for name in wanted:
        matches = [path for path in found if name in (path, path.partition(".")[0])]
        if not matches:
            raise AccelError(f"Unknown component {name!r}. This model has: {', '.join(found)}.")
        selected |= {path: found[path] for path in matches}
    return selected


def device_of(module: nn.Module) -> torch.device:
    devices = (parameter.device for parameter in module.parameters() if not parameter.is_meta)
    return next(devices, torch.device("cpu"))


def main_device(modules: Iterable[nn.Module]) -> torch.device:
    """A pipeline may keep its text encoders on the CPU."""
    devices = (device for device in map(device_of, modules) if device.type != "cpu")
    return next(devices, torch.device("cpu"))


def _unwrapped(module: Any) -> nn.Module:
    """A `PeftModel` only passes calls on, and may be put around a component at any time."""
    is_wrapper = type(module).__module__ == "peft.peft_model" and not (
        module.active_peft_config.is_prompt_learning
    )
    return module.get_base_model() if is_wrapper else module


def _halves(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Autoencoders are used through `encode` and `decode`, which never reach their `forward`."""
    if hasattr(type(module), "decode"):
        for name, half in module.named_children():
            if name in ("encoder", "decoder") and type(half).forward is not nn.Module.forward:
                yield prefix + name, half
