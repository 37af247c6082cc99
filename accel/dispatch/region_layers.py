"""Which of a component's submodules may be regions."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import nn

from accel.guard.watch import Watch
from accel.model import swap
from accel.model.components import layers_with_products

# A layer in which nothing could be compiled is tried again after this many calls of its component.
RETRY_CALLS = 64


class Layer(NamedTuple):
    name: str
    weight_holder: nn.Module  # Itself, or a layer within it.
    kind: Hashable  # Equal for the blocks of a stack, and for experts.


class Layers:
    """A component's submodules that may be regions, which this intercepts."""

    def __init__(self, component: nn.Module, handler: type) -> None:
        # Dynamo would trace the interceptors, and each block anew.
        taken = list(filter(swap.is_given_to_dynamo, component.modules()))
        within = {layer for module in taken for layer in module.modules()}
        for module in taken:
            swap.release(module, handler)
        self.found: dict[nn.Module, Layer] = {}
        for module, (name, holder) in layers_with_products(component).items():
            if module not in within:
                path = tuple([part for part in name.split(".") if not part.isdigit()])
                kind = type(module), path, *[each.shape for each in _own_weights(holder)]
                self.found[module] = Layer(name, holder, kind)
                if swap.is_free(module):
                    swap.intercept(module, handler(module))
        self.holders = {layer.weight_holder for layer in self.found.values()}
        # Why nothing in a layer could be compiled, by the layer and the shapes of its inputs.
        self.plain: dict[tuple[nn.Module, Hashable], str] = {}
        self._calls, self._watch = 0, Watch()
        for module in component.modules():
            self._watch.container(module._modules)
            self._watch.names(vars(module), {"forward", "_compiled_call_impl"})
        self._watch.start()
        self._tables = [module._parameters for module in component.modules()]

    def parameters(self) -> Iterable[torch.Tensor] | None:
        """The component's, with no walk of its tree. None if it has other layers by now."""
        every = itertools.chain.from_iterable(table.values() for table in self._tables)
        return None if self._watch.changed() else (each for each in every if each is not None)

    def serve_next_call(self) -> bool:
        self._calls += 1
        return self._calls < RETRY_CALLS and not self._watch.changed()


def storage(module: nn.Module) -> Hashable:
    return tuple([(each.device, each.dtype) for each in _own_weights(module)])


def _own_weights(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in module._parameters.values() if each is not None]
