"""A component's structure and Python state at one moment, with its weights found by name."""

from __future__ import annotations

import hashlib
import itertools
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from accel.errors import UnsupportedError
from accel.guard import lora, modules, quantised, weight_norm
from accel.guard.footprint import Footprint
from accel.guard.state import Describer
from accel.guard.versions import require_plain
from accel.protocol import QUANTISED


@dataclass(frozen=True)
class Source:
    """Where a weight's values come from."""

    tensor: torch.Tensor
    adapters: tuple[lora.Adapter, ...] = ()
    encoding: quantised.Encoding | None = None  # Then `tensor` is only an outline.

    @property
    def parts(self) -> tuple[torch.Tensor, ...]:
        return self.encoding.encoded.parts if self.encoding else (self.tensor,)


@dataclass(eq=False)
class Layer:
    """A module as a graph sees it: a foldable PEFT layer appears as the layer that it wraps."""

    module: nn.Module
    weights: dict[str, str] = field(default_factory=dict)  # By attribute.
    children: dict[str, Layer] = field(default_factory=dict)
    scale_attribute: str | None = None
    # Whether a trace starts without transformers' hooks for hidden states, and installs its own.
    # So a model that has been asked for those before shares its captures with one that has not.
    sheds_hooks: bool = False
    normed: set[str] = field(default_factory=set)  # The attributes that `weight_norm` sets.
    decoded: dict[str, str] = field(default_factory=dict)  # Its `forward`'s own `weights`.


class Snapshot:
    """Components with equal layers and attributes have equal keys. `Footprint` covers the code."""

    def __init__(self, module: nn.Module) -> None:
        # Done first, so that a hooked model is refused quickly. The root's hooks run outside accel.
        for path, layer in itertools.islice(module.named_modules(), 1, None):
            modules.require_unhooked(layer, f"the layer {path}", may_be_normed=True)
        self.describer = Describer()
        self.watch = self.describer.watch
        self.sources: dict[str, Source] = {}
        self.scaled_layers: list[Layer] = []
        # For each hook of `weight_norm`: the name of its magnitudes, its layer and itself.
        self.normed: list[tuple[str | None, nn.Module, Any]] = []
        self.folds_adapters = False
        # By `Premises`. They refer to these layers, so they are kept here and freed with them.
        self.footprints: WeakKeyDictionary[Any, Footprint] = WeakKeyDictionary()
        self._layers: dict[int, tuple[str, Layer]] = {}
        self.names: dict[int, str] = {}  # Of the weights, by `id`.
        self._hash = hashlib.sha256()
        self._sheds_hooks = False
        self._may_fold = lora.may_fold_within(module)

        self.root = self._visit(module, "")
        if self.describer.problem:
            raise UnsupportedError(self.describer.problem)
        self.key = self._hash.hexdigest()
        self.adapters = [each for source in self.sources.values() for each in source.adapters]
        self.is_quantised = any(source.encoding for source in self.sources.values())
        self.weights = [part for source in self.sources.values() for part in source.parts]
        self.weights += [part for each in self.adapters for part in (each.down, each.up)]
        self.watch.start()

    def scales(self) -> list[Any]:
        """The current strengths of the adapters that are not folded."""
        return [_floats(getattr(x.module, x.scale_attribute or "")) for x in self.scaled_layers]

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())

    def _visit(
        self, module: nn.Module, path: str, adapters: tuple[lora.Adapter, ...] = ()
    ) -> Layer:
        if id(module) in self._layers and not adapters:
            first_path, layer = self._layers[id(module)]
            self._note(path, "is", first_path)
            return layer
        layer = Layer(module, scale_attribute=lora.scale_attribute(module))
        if not adapters:
            self._layers[id(module)] = path, layer
        norms = weight_norm.hooks(module) if path else {}
        if norms:
            layer.normed = weight_norm.results(module)
            self._note(self.describer.describe(tuple(norms.values())))
        modules.watch_module(self.watch, module, layer.normed)
        self._note(path, self.describer.describe(type(module)))
        if path and quantised.is_cast(module):
            self._note("cast")
            quantised.watch_hook(module, self.watch)
        if hasattr(type(module), "__del__"):  # A trace makes no copy of a layer that is described.
            self._note(self.describer.describe(module))

        members = modules.attributes(module, layer.normed) | module._parameters | module._buffers
        for name, value in members.items():
            if isinstance(value, torch.Tensor):
                if self._add_quantised(layer, path, name, value):
                    continue
                folded = adapters if name == "weight" else ()
                layer.weights[name] = self._weight(path + name, value, folded)
                self._note(name, "is", layer.weights[name], self.describer.attributes(value))
            elif name == layer.scale_attribute:
                self.scaled_layers.append(layer)
            else:
                self._note(name, self.describer.describe(value))
        self.normed += [(layer.weights.get(f"{x.name}_g"), module, x) for x in norms.values()]
        outer = self._sheds_hooks
        if path and not outer and (hooks := modules.gathering_hooks(module)):
            self._note(self.describer.describe(tuple(hooks.values())))
        self._sheds_hooks = layer.sheds_hooks = outer or modules.installs_gathering_hooks(module)
        for name, child in module._modules.items():
            if child is not None:
                layer.children[name] = self._visit_child(module, child, f"{path}{name}.")
        self._sheds_hooks = outer
        return layer

    def _visit_child(self, parent: nn.Module, child: Any, path: str) -> Layer:
        may_fold = self._may_fold and lora.may_fold_within(parent)
        if lora.is_tuner(child) and quantised.has_encoded_weight(child.base_layer):
            may_fold = False  # Its weight is read as it lies.
        if may_fold and lora.is_tuner(child):
            self.watch.members(type(child))
        adapters = lora.foldable_adapters(child) if may_fold else None
        if adapters is None:
            return self._visit(child, path)
        self.folds_adapters = True
        for part in child.modules():
            modules.watch_module(self.watch, part)
        for switch in (child.merged_adapters, child.active_adapters, child.lora_variant):
            self.watch.container(switch)
        return self._visit(child.base_layer, path, tuple(adapters))

    def _add_quantised(self, layer: Layer, path: str, name: str, tensor: torch.Tensor) -> bool:
        encoding = quantised.encoding_of(layer.module, name, tensor, self.watch)
        if encoding is None:
            return False
        decoded = layer.weights[name] = path + name + QUANTISED
        if encoding.stored is not None:
            layer.weights[name] = self._weight(path + name, encoding.stored, ())
            layer.decoded[name] = decoded
        self.sources[decoded] = Source(encoding.outline, encoding=encoding)
        self._note(name, "is", encoding.encoded.format, layer.weights[name])
        return True

    def _weight(self, name: str, tensor: torch.Tensor, adapters: tuple[lora.Adapter, ...]) -> str:
        require_plain(tensor, f"the weight {name}")
        if not adapters:
            name = self.names.setdefault(id(tensor), name)  # Tied weights share a name.
        self.sources[name] = Source(tensor, adapters)
        return name


def _floats(scale: Any) -> Any:
    """So that a scale of 1 and one of 0.5 share a graph."""
    match scale:
        case list():
            return list(map(_floats, scale))
        case dict():
            return {name: _floats(value) for name, value in scale.items()}
        case int():
            return float(scale)
    return scale
