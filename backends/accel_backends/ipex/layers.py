"""Convolutions and linear layers through `ipex.optimize`, which is given copies of the weights."""

from __future__ import annotations

from typing import Any

import intel_extension_for_pytorch as ipex
import torch
from torch import fx, nn

from ..shared.epilogue import epilogue, reuse_residuals
from ..shared.layers import layers
from ..shared.nodes import CONV, DECONV, opaque, replace, val

_ops = torch.ops.ipex_prepack


def lower(graph: fx.Graph) -> None:
    for layer in layers(graph):
        node, value = layer.node, layer.value
        if value.dtype not in (torch.float32, torch.bfloat16):
            continue
        operands = layer.weight, layer.bias, layer.form, node.target is DECONV
        module = opaque(node, None, optimised, *operands, hint=[*val(layer.x).shape])
        if node.target is CONV and _can_pack(value.dtype):
            last, residual, activation = epilogue(node, with_residual=True)
            replace(last, opaque(last, value, convolve, module, layer.x, activation, residual))
        else:
            replace(node, opaque(node, value, apply, module, layer.x))
    reuse_residuals(graph, convolve, convolve_into)


def _can_pack(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or ipex._C.onednn_has_bf16_support()


def optimised(
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    form: dict[str, Any],
    transposed: bool,
    hint: list[int],
) -> nn.Module:
    layer: Any
    kernel: Any
    first, second, *kernel = weight.shape
    if not kernel:
        layer = nn.Linear(second, first, device="meta")
    elif transposed:
        layer = nn.ConvTranspose2d(first, second * form["groups"], kernel, **form, device="meta")
    else:
        layer = nn.Conv2d(second * form["groups"], first, kernel, **form, device="meta")
    layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format), False)
    layer.bias = None if bias is None else nn.Parameter(bias.clone(), False)
    layer.input_shape = torch.Size(hint)  # What `sample_input` would record, by running the layer.
    return ipex.optimize(
        nn.Sequential(layer).eval(),
        dtype=weight.dtype,
        level="O1",
        inplace=True,
        # The graph's passes have done this.
        conv_bn_folding=False,
        linear_bn_folding=False,
        # oneDNN's product, which unlike MKL's stays packed for another number of rows.
        auto_kernel_selection=True,
        weights_prepack=_can_pack(weight.dtype),
    )[0]


def apply(layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return layer.forward(x)


def convolve(layer: Any, x: torch.Tensor, activation: str, residual: Any) -> torch.Tensor:
    if residual is not None:  # IPEX adds only in place.
        result = layer.forward(x).add_(residual)
        return result if activation == "none" else result.relu_()
    if activation == "none":
        return layer.forward(x)
    return getattr(_ops, f"convolution_{activation}_run")(x, layer.ctx)


def convolve_into(layer: Any, x: torch.Tensor, activation: str, residual: Any) -> torch.Tensor:
    run = _ops.convolution_add_run if activation == "none" else _ops.convolution_add_relu_run
    return run(x, residual, alpha=1.0, W_prepack=layer.ctx)
