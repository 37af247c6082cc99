"""A CPU's convolutions and linear layers as oneDNN calls on packed weights.

Inductor does this only for weights that it has frozen into a build.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..shared.epilogue import epilogue, is_spent
from ..shared.nodes import CONV, LINEAR, arguments, calls, opaque, replace, val
from ..shared.rewrites import is_layer

_ops = torch.ops.mkldnn


def lower(graph: fx.Graph) -> None:
    for node in calls(graph, CONV, LINEAR):
        value, given = val(node), arguments(node)
        if not (is_layer(node) and _is_supported(value.dtype) and value.numel()):
            continue
        x, weight, bias = given["input"], given["weight"], given["bias"]
        if node.target is LINEAR and val(weight).ndim == 2 and value.ndim > 1:
            last, _, activation = epilogue(node, with_residual=False)
            packed = opaque(node, None, pack_linear, weight, hint=value.numel() // value.shape[-1])
            replace(last, opaque(last, value, linear, x, packed, bias, activation))
        elif node.target is CONV and value.ndim == 4:
            last, residual, activation = epilogue(node, with_residual=True)
            form = [
                *(_pair(given[name]) for name in ("padding", "stride", "dilation")),
                given["groups"],
            ]
            packed = opaque(node, None, pack_convolution, weight, form, hint=list(val(x).shape))
            operands = (x, packed, bias, form, activation, residual)
            replace(last, opaque(last, value, convolve, *operands))


def reuse_residuals(graph: fx.Graph) -> None:
    """Add into a residual that nothing needs afterwards. The order of the calls must be final."""
    for node in calls(graph, convolve):
        residual: Any = node.args[-1]
        if residual and is_spent(residual, node, fresh=(convolve, convolve_into)):
            node.target = convolve_into


def _is_supported(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return _ops._is_mkldnn_bf16_supported()
    return _ops._is_mkldnn_fp16_supported() if dtype == torch.float16 else dtype == torch.float32


def _pair(sizes: Sequence[int]) -> list[int]:
    return [sizes[0], sizes[-1]]


def pack_linear(weight: torch.Tensor, hint: int) -> torch.Tensor:
    return _ops._reorder_linear_weight(weight.clone(memory_format=torch.contiguous_format), hint)


def pack_convolution(weight: torch.Tensor, form: Sequence[Any], hint: list[int]) -> torch.Tensor:
    own = weight.clone(memory_format=torch.channels_last)
    return _ops._reorder_convolution_weight(own, *form, hint)


def linear(x: torch.Tensor, weight: Any, bias: Any, activation: str) -> torch.Tensor:
    return _ops._linear_pointwise.default(x, weight, bias, activation, [], "")


def convolve(
    x: torch.Tensor, weight: Any, bias: Any, form: Sequence[Any], activation: str, residual: Any
) -> torch.Tensor:
    if residual is None:
        return _ops._convolution_pointwise.default(x, weight, bias, *form, activation, [], "")
    return _ops._convolution_pointwise.binary(x, residual, weight, bias, *form, *_sum(activation))


def convolve_into(
    x: torch.Tensor, weight: Any, bias: Any, form: Sequence[Any], activation: str, residual: Any
) -> torch.Tensor:
    return _ops._convolution_pointwise_.binary(residual, x, weight, bias, *form, *_sum(activation))


def _sum(activation: str) -> tuple[Any, ...]:
    return "add", 1.0, None if activation == "none" else activation, [], None
