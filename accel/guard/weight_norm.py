"""`torch.nn.utils.weight_norm`, whose hook sets a layer's weight from two parameters on each call.

A graph captures that arithmetic. The weight is then a result of the call, and no part of its state.
"""

from __future__ import annotations

from torch import nn
from torch.nn.utils.weight_norm import WeightNorm


def hooks(layer: nn.Module) -> dict[int, WeightNorm]:
    return {n: hook for n, hook in layer._forward_pre_hooks.items() if type(hook) is WeightNorm}


def results(layer: nn.Module) -> set[str]:
    """The attributes that its hooks set."""
    return {hook.name for hook in hooks(layer).values()}


def refresh(layer: nn.Module) -> None:
    """Leave the layer as a call of it would."""
    for hook in hooks(layer).values():
        hook(layer, ())
