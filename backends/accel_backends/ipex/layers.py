"""Convolutions and linear layers through `ipex.optimize`, which is given copies of the weights."""

from __future__ import annotations

from typing import Any

import intel_extension_for_pytorch as ipex
import torch
from torch import fx, nn

from ..shared.nodes import CONV, LINEAR, arguments, calls, opaque, replace, val
from ..shared.rewrites import is_layer

_ops = torch.ops.ipex_prepack


def lower(graph: fx.Graph) -> None:
    for node in calls(graph, CONV, LINEAR):
        value, given = val(node), arguments(node)
        if not is_layer(node) or value.dtype not in (torch.float32, torch.bfloat16):
            continue
        x, weight, bias = given["input"], given["weight"], given["bias"]
        if node.target is LINEAR and val(weight).ndim == 2 and value.ndim > 1 and value.numel():
            layer = opaque(node, None, optimised_linear, weight, bias)
            replace(node, opaque(node, value, apply, layer, x))
        elif node.target is CONV and value.ndim == 4 and value.numel():
            form = [given[name] for name in ("stride", "padding", "dilation", "groups")]
            layer = opaque(node, None, optimised_convolution, weight, bias, *form)
            replace(node, opaque(node, value, apply, layer, x))


def optimised_linear(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
    return _optimised(nn.Linear(*weight.shape[::-1], device="meta"), weight, bias)


def optimised_convolution(
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> nn.Module:
    outputs, inputs, *kernel = weight.shape
    form: Any = (kernel, stride, padding, dilation, groups)
    return _optimised(nn.Conv2d(inputs * groups, outputs, *form, device="meta"), weight, bias)


def _optimised(layer: nn.Module, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Module:
    """The graph's passes have folded the batch norms already, and oneDNN beats MKL on AMD."""
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format), False)
    layer.bias = None if bias is None else nn.Parameter(bias.clone(), False)  # type: ignore[assignment]
    return ipex.optimize(
        nn.Sequential(layer).eval(),
        dtype=weight.dtype,
        level="O1",
        inplace=True,
        conv_bn_folding=False,
        linear_bn_folding=False,
        auto_kernel_selection=True,
        # Without the instructions for it, IPEX refuses to pack bf16.
        weights_prepack=weight.dtype == torch.float32 or ipex._C.onednn_has_bf16_support(),
    )[0]


def apply(layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return layer.forward(x)
