"""What the inputs of one of PyTorch's operators say about its work.

The profiler's own `with_flops` knows neither attention nor the operators that compilers call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

Shapes = Sequence[Sequence[int]]
Formula = Callable[[Shapes, Sequence[Any]], int]

_ARITHMETIC = {"float": "fp32", "double": "fp64", "c10::Half": "fp16", "c10::BFloat16": "bf16"}


def _product(first: int) -> Formula:
    return lambda shapes, _: 2 * math.prod(shapes[first]) * shapes[first + 1][-1]


def _linear(weight: int) -> Formula:
    return lambda shapes, _: 2 * math.prod(shapes[0]) * shapes[weight][0]


def _convolution(weight: int, stride: int, padding: int, dilation: int) -> Formula:
    def flops(shapes: Shapes, values: Sequence[Any]) -> int:
        (batch, _, *sizes), window = shapes[0], shapes[weight][2:]
        if values[dilation + 1] is True:  # Transposed, so each input pixel meets each weight.
            return 2 * batch * math.prod(sizes) * math.prod(shapes[weight])
        # A list of one number holds for every axis.
        settings = (values[at] * len(sizes) for at in (stride, padding, dilation))
        pixels = math.prod(
            (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
            for size, taps, step, pad, gap in zip(sizes, window, *settings, strict=False)
        )
        return 2 * batch * pixels * math.prod(shapes[weight])

    return flops


def _attention(shapes: Shapes, _: Sequence[Any]) -> int:
    query, key, value = shapes[:3]
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


_FORMULAS: dict[str, Formula] = {
    "aten::mm": _product(0),
    "aten::bmm": _product(0),
    "aten::addmm": _product(1),
    "aten::baddbmm": _product(1),
    "aten::linear": _linear(1),
    "aten::convolution": _convolution(1, stride=3, padding=4, dilation=5),
    "aten::_convolution": _convolution(1, stride=3, padding=4, dilation=5),
    "aten::scaled_dot_product_attention": _attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten::_scaled_dot_product_flash_attention": _attention,
    "aten::_scaled_dot_product_efficient_attention": _attention,
    "aten::_scaled_dot_product_cudnn_attention": _attention,
    "mkl::_mkl_linear": _linear(2),
}


def flops_of(event: Any) -> int:
    """Those of a product, a convolution or attention. Any other operator counts as none."""
    formula = _FORMULAS.get(event.name())
    try:
        return formula(event.shapes(), event.concrete_inputs()) if formula else 0
    except (IndexError, TypeError, ValueError):  # A nested or opaque tensor shows no shape.
        return 0


def shapes_of(event: Any) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in event.shapes() if shape)


def arithmetic_of(event: Any) -> str:
    return _ARITHMETIC.get(next(iter(event.dtypes()), ""), "")
