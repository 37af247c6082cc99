"""`torch.nn.utils.weight_norm`, whose hook sets a layer's weight from two parameters on each call.

A graph captures that arithmetic. The weight is then a result of the call, and no part of its state.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm


def hooks(layer: nn.Module) -> dict[int, WeightNorm]:
    return {n: hook for n, hook in layer._forward_pre_hooks.items() if type(hook) is WeightNorm}


def results(layer: nn.Module) -> set[str]:
    """The attributes that its hooks set."""
    return {hook.name for hook in hooks(layer).values()}


class Normed:
    """One weight that a hook sets, for as long as the layer's parameters stay the same."""

    def __init__(self, layer: nn.Module, hook: WeightNorm) -> None:
        self._layer, self._hook = layer, hook
        self._weight: Callable[[], object] = lambda: None

    def refresh(self) -> None:
        """Leave the layer as a call of it would."""
        state, name = vars(self._layer), self._hook.name
        if state.get(name, self._layer) is not self._weight():
            with torch.no_grad():
                self._hook(self._layer, ())
            self._weight = weakref.ref(state[name])
