"""A copy of a component's module tree to trace, so that tracing never touches the user's."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from accel.guard import modules, quantised, weight_norm
from accel.guard.side_effects import SideEffectError
from accel.guard.snapshot import Layer, Snapshot
from accel.model import swap


class Twin:
    """The same layers over other weights and scales. Values that are not modules are shared.

    So are the layers whose `id` is in `originals`, which the code could tell from a copy.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        weights: Mapping[str, torch.Tensor],
        scales: Sequence[Any],
        originals: Collection[int],
    ) -> None:
        self._weights, self._originals = weights, originals
        self._scales = dict(zip(snapshot.scaled_layers, scales, strict=True))
        self.copies: dict[Layer, nn.Module] = {}
        self._root_layer = snapshot.root
        self.root = self._copy(snapshot.root)

    def _copy(self, layer: Layer) -> nn.Module:
        if id(layer.module) in self._originals:
            return layer.module
        if layer in self.copies:
            return self.copies[layer]
        module = self.copies[layer] = shallow_copy(layer.module)
        state = vars(module)
        if layer.sheds_hooks:
            state.pop(modules.HAS_GATHERING_HOOKS, None)
            for number in modules.gathering_hooks(module):
                del module._forward_hooks[number]
        for attribute in layer.normed:  # Until its hook has run, it holds an earlier call's values.
            state.pop(attribute, None)
        for attribute, name in layer.weights.items():
            tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, state)
            next(table for table in tables if attribute in table)[attribute] = self._weights[name]
        for name, child in layer.children.items():
            module._modules[name] = self._copy(child)
        if layer.scale_attribute:
            state[layer.scale_attribute] = self._scales[layer]
        state.update(quantised.hooked_state(layer.module))
        if layer.decoded:  # Other layers may read the stored weight, as for its dtype.
            inner = module if layer is self._root_layer else shallow_copy(module)
            for attribute, name in layer.decoded.items():
                inner._parameters[attribute] = self._weights[name]  # type: ignore[assignment]
            if inner is not module:
                state["forward"] = inner.forward
        return module


@contextlib.contextmanager
def unchanging(root: nn.Module) -> Iterator[None]:
    """What a call sets on a copy of a layer would be lost."""
    states = [(module, _state(module)) for module in root.modules()]
    yield
    for module, before in states:
        after = _state(module)
        for name in before | after:
            if before.get(name) is not after.get(name):
                raise SideEffectError(f"a call sets the attribute {type(module).__name__}.{name}")


def shallow_copy(module: nn.Module) -> nn.Module:
    """An uncompiled module with the same contents, in tables of its own."""
    copied = object.__new__(type(module))
    for name, value in vars(module).items():
        if name in modules.TABLES or name.startswith("_forward_hooks"):
            vars(copied)[name] = copy.copy(value)
        elif name not in ("forward", "_compiled_call_impl", *swap.ADDED):
            vars(copied)[name] = value
    return copied


def _state(module: nn.Module) -> dict[str, Any]:
    hooks = {f"hook {n}": hook for n, hook in modules.hooks(module).items()}
    tables = module._parameters | module._buffers | module._modules
    return modules.attributes(module, weight_norm.results(module)) | tables | hooks
