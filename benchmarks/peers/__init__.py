"""The other ways to run a model, as contenders of `accel.benchmark`.

A peer is a function from a module to the `forward` that takes its place.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.model.components import find_components

Forward = Callable[..., Any]
Peer = Callable[[nn.Module], Forward]


def contender(name: str, peer: Peer) -> dict[str, Any]:
    return dict(backend=None, name=name, prepare=functools.partial(apply, peer))


def apply(peer: Peer, model: Any) -> Any:
    """Each component is converted on its first call, so one that is not called costs nothing."""
    for module in find_components(model).values():
        converted = functools.cache(functools.partial(peer, copy.copy(module)))
        module.forward = lambda *args, _get=converted, **kwargs: _get()(*args, **kwargs)
    return model


def traced(trace: Callable[[nn.Module, tuple[torch.Tensor, ...]], Forward]) -> Peer:
    """For a library that needs sample tensors. Later calls must be like the first."""

    def peer(module: nn.Module) -> Forward:
        forward: Forward | None = None

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal forward
            tensors = [x.contiguous() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
            if forward is None:
                forward = trace(_TensorsOnly(module, lambda: (args, kwargs)).eval(), tuple(tensors))
            return forward(*tensors)

        return call

    return peer


def channels_last(module: nn.Module) -> nn.Module:
    """Unlike `module.to`, this accepts a model that also has 3D convolutions."""
    return module._apply(lambda x: x.to(memory_format=torch.channels_last) if x.ndim == 4 else x)


class _TensorsOnly(nn.Module):
    """One call of a module, with every argument but its tensors fixed."""

    def __init__(self, module: nn.Module, call: Callable[[], Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), self.call())
        return self.module(*args, **kwargs)
