"""Finding the parts of a model that are worth compiling."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from accel.errors import AccelError

Part = TypeVar("Part")
# A layer with less than this share of a module's weights does little of its work.
_LARGE_SHARE = 0.1
_PEFT_MODEL = "peft.peft_model.PeftModel"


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
        _inherits(module, "transformers.generation.utils.GenerationMixin")
        and module.main_input_name == "input_ids"
        and not module.config.is_encoder_decoder  # type: ignore[union-attr]
    )


def is_generation(model: object, example: Mapping[str, Any]) -> bool:
    """Whether an example holds the arguments of `generate`, and not those of `forward`."""
    scores = "labels" in example or example.get("use_cache") is False
    return is_language_model(model) and not scores


def find_components(model: object) -> dict[str, nn.Module]:
    """Map attribute paths to modules. A bare module is its own component, named "model"."""
    if _inherits(model, "transformers.pipelines.base.Pipeline"):
        model = model.model  # type: ignore[attr-defined]
    if isinstance(model, nn.Module):
        return _parts(model, "") or {"model": _unwrapped(model)}
    if not is_pipeline(model):
        raise AccelError(
            f"Expected a model, not {type(model).__name__}. Pass a loaded diffusers or "
            "transformers pipeline or a torch.nn.Module, such as the result of `from_pretrained`."
        )
    found: dict[str, nn.Module] = {}
    for name in model.config:  # type: ignore[attr-defined]
        module = vars(model).get(name)
        if name == "safety_checker":  # It edits NumPy pictures, but its time goes into a ViT.
            name, module = f"{name}.vision_model", getattr(module, "vision_model", None)
        if isinstance(module, nn.Module):
            found |= _components(module, name)
    return found


def sole_component(model: Any) -> nn.Module | None:
    """The component that gets a model's arguments just as they are, if there is one."""
    adds_prompt = _inherits(model, _PEFT_MODEL) and model.active_peft_config.is_prompt_learning
    is_whole = isinstance(model, nn.Module) and not adds_prompt and not _parts(model, "")
    return _unwrapped(model) if is_whole else None


def separate_encoder(module: Any) -> nn.Module | None:
    """An encoder-decoder's encoder, which `generate` runs once before it calls `forward`."""
    if not _inherits(module, "transformers.generation.utils.GenerationMixin"):
        return None
    is_split = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    encoder = module.get_encoder() if is_split else None
    return None if encoder is module else encoder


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


def large_layers(module: nn.Module) -> list[nn.Module]:
    """Its layers, at any depth, that hold a large share of the weights that it multiplies by."""
    sizes: dict[nn.Module, int] = {}

    def measure(layer: nn.Module) -> int:
        if layer not in sizes:
            own = () if isinstance(layer, nn.Embedding) else layer.parameters(recurse=False)
            sizes[layer] = sum(each.numel() for each in own if not nn.parameter.is_lazy(each))
            sizes[layer] += sum(map(measure, layer.children()))
        return sizes[layer]

    least = max(_LARGE_SHARE * measure(module), 1)
    return [layer for layer, size in sizes.items() if size >= least and layer is not module]


def layers_with_products(component: nn.Module) -> dict[nn.Module, tuple[str, nn.Module]]:
    """Map each submodule that multiplies by weights to its path, and to a layer that holds one."""
    found: dict[nn.Module, tuple[str, nn.Module]] = {}

    def visit(module: nn.Module, path: str) -> nn.Module | None:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag | torch.jit.ScriptModule):
            return None
        holder = module if any(map(is_matrix, module._parameters.values())) else None
        for name, child in module._modules.items():
            inner = None if child is None else visit(child, f"{path}.{name}" if path else name)
            holder = inner if holder is None else holder
        if holder is not None and path and _has_forward(module):
            found.setdefault(module, (path, holder))
        return holder

    visit(component, "")
    return found


def is_matrix(weight: torch.Tensor | None) -> bool:
    """Or a convolution's filters, as against a bias or a gain."""
    return weight is not None and not nn.parameter.is_lazy(weight) and weight.ndim > 1


def _inherits(value: object, *classes: str) -> bool:
    return any(f"{cls.__module__}.{cls.__name__}" in classes for cls in type(value).__mro__)


def _unwrapped(module: Any) -> nn.Module:
    """PEFT's wrappers only prepare calls and pass them on, and may be added at any time."""
    while True:
        if _inherits(module, _PEFT_MODEL, "peft.mixed_model.PeftMixedModel"):
            module = module.base_model
        elif _inherits(
            module,
            "peft.tuners.tuners_utils.BaseTuner",
            "peft.tuners.adaption_prompt.model.AdaptionPromptModel",
        ):
            module = module.model
        else:
            return module


def _components(module: nn.Module, name: str) -> dict[str, nn.Module]:
    return _parts(module, f"{name}.") or {name: _unwrapped(module)}


def _parts(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """The components of a module that is used through other methods than `forward`, if it is."""
    module = _unwrapped(module)
    if embedders := _embedders(module, prefix):
        return embedders
    if not (used := _used_directly(module)):
        return {}
    large = large_layers(module)
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        if name in used or (child in large and _has_forward(child) and child._modules):
            found |= _components(child, prefix + name)
    return found


def _embedders(module: nn.Module, prefix: str, is_within: bool = False) -> dict[str, nn.Module]:
    """The transformers models within one of sentence-transformers'. The rest does little."""
    found: dict[str, nn.Module] = {}
    homes = (cls.__module__.partition(".")[0] for cls in type(module).__mro__)
    if is_within or "sentence_transformers" in homes:
        for name, child in module.named_children():
            if _inherits(_unwrapped(child), "transformers.modeling_utils.PreTrainedModel"):
                found |= _components(child, prefix + name)
            else:
                found |= _embedders(child, f"{prefix}{name}.", True)
    return found


def _used_directly(module: nn.Module) -> list[str]:
    """An autoencoder's two parts, or the language model that a wrapper's `generate` goes to."""
    children = dict(module.named_children())
    if hasattr(type(module), "decode"):
        parts = (name for name in ("encoder", "decoder") if name in children)
        return [name for name in parts if _has_forward(children[name])]
    generate = getattr(type(module), "generate", None)
    is_own = generate and getattr(generate, "__qualname__", "") != "GenerationMixin.generate"
    if is_own and not is_language_model(module):
        return [name for name, child in children.items() if is_language_model(child)]
    return []


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
