"""The convolutions and linear layers whose weights a library can pack."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .nodes import CONV, DECONV, LINEAR, arguments, calls, val
from .rewrites import is_layer


@dataclass(frozen=True)
class Layer:
    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    form: dict[str, Any]  # A convolution's stride, padding and so on, with two of each size.

    @property
    def value(self) -> torch.Tensor:
        return val(self.node)

    @property
    def rows(self) -> int:
        return self.value.numel() // self.value.shape[-1]


def layers(graph: fx.Graph, *targets: Any) -> Iterator[Layer]:
    for node in calls(graph, *(targets or (CONV, DECONV, LINEAR))):
        given = arguments(node)
        x, weight, bias = given.pop("input"), given.pop("weight"), given.pop("bias")
        if not (is_layer(node) and val(node).is_floating_point()):
            continue
        if not (val(node).numel() and val(x).numel()):
            continue
        if val(weight).ndim == 2 and val(x).ndim > 1 if node.target is LINEAR else val(x).ndim == 4:
            form = {k: v if isinstance(v, int) else [v[0], v[-1]] for k, v in given.items()}
            yield Layer(node, x, weight, bias, form)
