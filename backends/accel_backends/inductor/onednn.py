"""A CPU's convolutions and linear layers as oneDNN calls on packed weights.

Inductor does this only for weights that it has frozen into a build.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..shared.epilogue import epilogue
from ..shared.layers import Layer, layers
from ..shared.nodes import CONV, DECONV, LINEAR, opaque, replace, val

_ops = torch.ops.mkldnn
# With more rows, packing the weight on each call is a small cost, and MKL is at least as fast.
_MOST_ROWS = 512


def lower(graph: fx.Graph) -> None:
    for layer in layers(graph):
        if _is_supported(layer.value.dtype):
            _LOWERINGS[layer.node.target](layer)


def _lower_linear(layer: Layer) -> None:
    if layer.value.dtype != torch.float32 or layer.rows <= _MOST_ROWS:
        last, _, activation = epilogue(layer.node, with_residual=False)
        packed = opaque(layer.node, None, pack_linear, layer.weight, hint=layer.rows)
        replace(last, opaque(last, layer.value, linear, layer.x, packed, layer.bias, activation))


def _lower_convolution(layer: Layer) -> None:
    last, residual, activation = epilogue(layer.node, with_residual=True)
    form = [layer.form[name] for name in ("padding", "stride", "dilation", "groups")]
    shape = [*val(layer.x).shape]
    packed = opaque(layer.node, None, pack_convolution, layer.weight, form, hint=shape)
    operands = layer.x, packed, layer.bias, form, activation, residual
    replace(last, opaque(last, layer.value, convolve, *operands))


def _lower_transposed(layer: Layer) -> None:
    node, given = layer.node, layer.form
    if given["groups"] == 1 and given["output_padding"] == [0, 0]:
        names = "padding", "output_padding", "stride", "dilation", "groups"
        form = [given[name] for name in names]
        packed = opaque(node, None, pack_transposed, layer.weight, form, hint=[*val(layer.x).shape])
        operands = layer.x, packed, layer.bias, form
        replace(node, opaque(node, layer.value, convolve_transposed, *operands))


_LOWERINGS: dict[Any, Callable[[Layer], None]] = {
    LINEAR: _lower_linear,
    CONV: _lower_convolution,
    DECONV: _lower_transposed,
}


def _is_supported(dtype: torch.dtype) -> bool:
    # Inductor does not use these fused calls with Arm's library either.
    if not torch.backends.mkldnn.is_available() or _ops._is_mkldnn_acl_supported():
        return False
    if dtype == torch.bfloat16:
        return _ops._is_mkldnn_bf16_supported()
    return _ops._is_mkldnn_fp16_supported() if dtype == torch.float16 else dtype == torch.float32


def pack_linear(weight: torch.Tensor, hint: int) -> torch.Tensor:
    return _ops._reorder_linear_weight(weight.clone(memory_format=torch.contiguous_format), hint)


def pack_convolution(weight: torch.Tensor, form: Sequence[Any], hint: list[int]) -> torch.Tensor:
    own = weight.clone(memory_format=torch.channels_last)
    return _ops._reorder_convolution_weight(own, *form, hint)


def pack_transposed(weight: torch.Tensor, form: Sequence[Any], hint: list[int]) -> torch.Tensor:
    own = weight.clone(memory_format=torch.channels_last)
    return _ops._reorder_convolution_transpose_weight(own, *form, hint)


def convolve_transposed(
    x: torch.Tensor, weight: Any, bias: Any, form: Sequence[Any]
) -> torch.Tensor:
    return _ops._convolution_transpose_pointwise.default(x, weight, bias, *form, "none", [], "")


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
