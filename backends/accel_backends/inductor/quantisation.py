"""Linear layers with weights that torchao has quantised, where that saves time.

Narrow weights pay for a layer on a few rows, which only waits for memory. Integer arithmetic pays
for a large product, in which quantising the activations is a small part.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor, fx

from ..shared.layers import Layer, layers
from ..shared.nodes import LINEAR, aten, before, cast, opaque, val
from . import thin

_DYNAMIC_ROWS, _DYNAMIC_WIDTH = 32, 512  # At least.
_GROUP = 32  # Weights that share an int4 scale.
_INNER_TILES = 8  # Of 16 columns each, in the GPU's int4 layout.


def quantise(graph: fx.Graph, schemes: Collection[str]) -> None:
    for layer in layers(graph, LINEAR):
        if layer.value.dtype == torch.float64:
            continue
        outputs, inputs = val(layer.weight).shape
        is_large = layer.rows >= _DYNAMIC_ROWS and min(outputs, inputs) >= _DYNAMIC_WIDTH
        columns = _GROUP if layer.value.is_cpu else 16 * _INNER_TILES
        if "int8-dynamic" in schemes and is_large and outputs % 8 == inputs % 8 == 0:
            thin.finish(layer, _int8_dynamic(layer))
        elif "int8-weight-only" in schemes and thin.is_thin(layer):
            thin.finish(layer, _int8_weight_only(layer))
        elif "int4-weight-only" in schemes and thin.is_thin(layer):  # noqa: SIM102
            if outputs % 16 == inputs % columns == 0:
                thin.finish(layer, _int4_weight_only(layer))


def _int8_weight(layer: Layer, largest: int) -> tuple[fx.Node, fx.Node]:
    weight = val(layer.weight)
    values = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    return (
        opaque(layer.node, values, int8_values, layer.weight, largest),
        opaque(layer.node, scales, int8_scales, layer.weight, largest),
    )


def _int8_weight_only(layer: Layer) -> fx.Node:
    values, scales = _int8_weight(layer, 127)
    return before(layer.node, aten.mul.Tensor, thin.product(layer, values), scales)


def _int8_dynamic(layer: Layer) -> fx.Node:
    place, on_cpu = layer.node, layer.value.is_cpu
    # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would overflow.
    largest_weight = 63 if on_cpu and not torch.cpu._is_vnni_supported() else 127
    values, scales = _int8_weight(layer, largest_weight)
    x = _matrix(layer, torch.float32)
    largest = before(place, aten.amax.default, before(place, aten.abs.default, x), [1], True)
    nonzero = before(place, aten.clamp_min.default, largest, 1e-30)
    step = before(place, aten.div.Tensor, nonzero, 127)
    steps = before(place, aten.round.default, before(place, aten.div.Tensor, x, step))
    if on_cpu:
        unsigned = cast(place, before(place, aten.add.Tensor, steps, 128), torch.uint8)
        packed = opaque(place, None, pack_int8, values)
        like = val(x).new_empty(layer.rows, len(val(scales)))
        product = opaque(place, like, int8_product, unsigned, packed, scales)
    else:
        operands = cast(place, steps, torch.int8), before(place, aten.t.default, values)
        sums = before(place, aten._int_mm.default, *operands)
        product = before(place, aten.mul.Tensor, sums, scales)
    return before(place, aten.mul.Tensor, product, step)


def _int4_weight_only(layer: Layer) -> fx.Node:
    x = _matrix(layer, torch.bfloat16)  # The kernels widen it, so a CPU needs no bf16 for this.
    packed = opaque(layer.node, None, pack_int4, layer.weight)
    like = val(x).new_empty(layer.rows, layer.value.shape[-1])
    return opaque(layer.node, like, int4_product, x, packed)


def _matrix(layer: Layer, dtype: torch.dtype) -> fx.Node:
    x = cast(layer.node, layer.x, dtype)
    return before(layer.node, aten.reshape.default, x, [layer.rows, -1])


def _int8(weight: Tensor, largest: int) -> tuple[Tensor, ...]:
    from torchao.quantization.utils import dynamically_quantize_per_channel

    return dynamically_quantize_per_channel(
        weight.float().contiguous(), -largest, largest, torch.int8
    )


def int8_values(weight: Tensor, largest: int) -> Tensor:
    return _int8(weight, largest)[0]


def int8_scales(weight: Tensor, largest: int) -> Tensor:
    return _int8(weight, largest)[1]


def pack_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    zero_points = torch.zeros(len(values), dtype=torch.int64)
    return torch.ops.onednn.qlinear_prepack(values, None), zero_points


def int8_product(x: Tensor, packed: tuple[Tensor, Tensor], scales: Tensor) -> Tensor:
    values, zeros = packed
    result: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
    return torch.ops.onednn.qlinear_pointwise.default(
        x, 1.0, 128, values, scales, zeros, None, *result
    )


def pack_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    from torchao.quantization.utils import groupwise_affine_quantize_tensor

    values, scales = groupwise_affine_quantize_tensor(weight.bfloat16().contiguous(), 4, _GROUP)
    pack = (
        aten._convert_weight_to_int4pack_for_cpu
        if weight.is_cpu
        else aten._convert_weight_to_int4pack
    )
    return pack(values.contiguous(), _INNER_TILES), scales


def int4_product(x: Tensor, packed: tuple[Tensor, Tensor]) -> Tensor:
    multiply = aten._weight_int4pack_mm_for_cpu if x.is_cpu else aten._weight_int4pack_mm
    return multiply(x.contiguous(), packed[0], _GROUP, packed[1])
