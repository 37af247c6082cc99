"""What the inputs of one of PyTorch's operators say about its work.

The profiler's own `with_flops` knows neither attention nor the operators that compilers call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

Shape = Sequence[int]
Shapes = Sequence[Shape]
Formula = Callable[[Shapes, Sequence[Any]], int]

_ARITHMETIC = {"float": "fp32", "double": "fp64", "c10::Half": "fp16", "c10::BFloat16": "bf16"}


def _product(first: int) -> Formula:
    return lambda shapes, _: 2 * math.prod(shapes[first]) * shapes[first + 1][-1]


def _linear(weight: int) -> Formula:
    return lambda shapes, _: 2 * math.prod(shapes[0]) * shapes[weight][0]


def _convolution(x: Shape, weight: Shape, padding: list, stride: list, dilation: list) -> int:
    batch, _, *sizes = x
    # A list of one number holds for every axis.
    settings = (each * len(sizes) for each in (padding, stride, dilation))
    pixels = math.prod(
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, pad, step, gap in zip(sizes, weight[2:], *settings, strict=False)
    )
    return 2 * batch * pixels * math.prod(weight)


def _aten_convolution(shapes: Shapes, values: Sequence[Any]) -> int:
    (x, weight), (stride, padding, dilation, is_transposed) = shapes[:2], values[3:7]
    if is_transposed:  # Each input pixel meets each weight.
        return 2 * x[0] * math.prod(x[2:]) * math.prod(weight)
    return _convolution(x, weight, padding, stride, dilation)


def _onednn_convolution(x: int) -> Formula:
    def flops(shapes: Shapes, values: Sequence[Any]) -> int:
        at = 3 if values[3] else 4  # One that adds a residual has one more tensor.
        return _convolution(shapes[x], shapes[at - 2], *values[at : at + 3])

    return flops


def _onednn_linear(shapes: Shapes, values: Sequence[Any]) -> int:
    adds_a_residual = len(shapes) == 5  # Which comes before the weight.
    return _linear(2 if adds_a_residual else 1)(shapes, values)


def _attention(shapes: Shapes, _: Sequence[Any]) -> int:
    query, key, value = shapes[:3]
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


_FORMULAS: dict[str, Formula] = {
    "aten::mm": _product(0),
    "aten::_int_mm": _product(0),
    "aten::bmm": _product(0),
    "aten::addmm": _product(1),
    "aten::baddbmm": _product(1),
    "aten::linear": _linear(1),
    "aten::convolution": _aten_convolution,
    "aten::_convolution": _aten_convolution,
    "aten::scaled_dot_product_attention": _attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten::_scaled_dot_product_flash_attention": _attention,
    "aten::_scaled_dot_product_efficient_attention": _attention,
    "aten::_scaled_dot_product_cudnn_attention": _attention,
    "mkl::_mkl_linear": _linear(2),
    "mkldnn::_linear_pointwise": _onednn_linear,
    "mkldnn::_convolution_pointwise": _onednn_convolution(x=0),
    "mkldnn::_convolution_pointwise_": _onednn_convolution(x=1),
    # IPEX hides its weights, and passes their sizes.
    "torch_ipex::ipex_linear": lambda shapes, values: 2 * math.prod(shapes[0]) * values[4],
    "torch_ipex::convolution_forward": lambda shapes, values: _convolution(shapes[0], *values[4:8]),
}


def flops_of(event: Any) -> int:
    """Those of a product, a convolution or attention. Any other operator counts as none."""
    formula = _FORMULAS.get(event.name())
    try:
        return formula(event.shapes(), event.concrete_inputs()) if formula else 0
    except (IndexError, TypeError, ValueError):  # A nested or opaque tensor shows no shape.
        return 0


def shapes_of(event: Any) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in event.shapes() if shape and all(shape))


def arithmetic_of(event: Any) -> str:
    return _ARITHMETIC.get(next(iter(event.dtypes()), ""), "")
