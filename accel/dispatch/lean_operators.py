"""Large fp32 layers on a CPU, as the check computes them. Only the order of the sums differs.

PyTorch's convolution holds two more copies of a picture, in oneDNN's layout, and fresh pages for
them cost nearly as much as the arithmetic. Here it goes a strip of rows at a time. Its dense
product is MKL's, which takes twice as long as oneDNN's on AMD's processors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from accel.support.memory import on_huge_pages

# malloc takes fresh pages for blocks from this size on, and reuses smaller ones.
FRESH_BYTES = 32 * 2**20
STRIP_BYTES = 4 * 2**20
LEAST_PRODUCTS = 2**28
_ROWS = -2


class LeanOperators(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = None
        if function in _FORMS and not kwargs and _are_plain(args):
            result = _FORMS[function](function, *args)
        return function(*args, **kwargs or {}) if result is None else result


def _are_plain(args: Any) -> bool:
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")) and all(
        type(each) in (Tensor, torch.nn.Parameter)
        and (each.is_cpu, each.dtype, each.layout) == (True, torch.float32, torch.strided)
        and not (each.is_nested or each.is_neg())
        for each in args
        if isinstance(each, Tensor)
    )


def _linear(_: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not (x.ndim > 1 and weight.shape[1:] == x.shape[-1:] and x.is_contiguous()):
        return None
    if x.numel() * len(weight) < LEAST_PRODUCTS or not torch.backends.mkldnn.is_available():
        return None
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return None
    return torch.ops.mkldnn._linear_pointwise(x, weight.contiguous(), bias, "none", [], "")


def _convolution(function: Any, x: Tensor, weight: Tensor, *others: Any) -> Tensor | None:
    """For a call with every argument, as a layer makes it."""
    if len(others) != 5 or x.ndim != weight.ndim:
        return None
    bias, strides, paddings, dilations, groups = others
    if not all(type(each) is tuple and len(each) == x.ndim - 2 for each in others[1:4]):
        return None
    if weight.nbytes > max(FRESH_BYTES, 4 * x.nbytes) and groups == 1:  # They are copied too.
        pieces = weight.nbytes // (2 * STRIP_BYTES)
        biases = [None] * pieces if bias is None else bias.chunk(pieces)
        pairs = zip(weight.chunk(pieces), biases, strict=False)
        return torch.cat([function(x, *pair, *others[1:]) for pair in pairs], 1)
    stride, padding = strides[_ROWS], paddings[_ROWS]
    window = dilations[_ROWS] * (weight.shape[_ROWS] - 1) + 1
    height = (x.shape[_ROWS] + 2 * padding - window) // stride + 1
    picture = x.nbytes * max(len(weight), x.shape[1]) // max(x.shape[1], 1)
    strips = picture // max(STRIP_BYTES, weight.nbytes)  # Each strip copies the weights.
    if picture < FRESH_BYTES or strips < 2 or padding >= window or height < 2 * window:
        return None
    rows, result = max(height // strips, 2), None
    for first in range(0, height, rows):
        last = min(first + rows, height) - 1
        start, stop = first * stride - padding, last * stride - padding + window
        edges = 0, 0, max(-start, 0), max(stop - x.shape[_ROWS], 0)
        strip = x[..., max(start, 0) : stop, :]
        strip = functional.pad(strip, edges) if any(edges) else strip
        sides = *paddings[:_ROWS], 0, paddings[-1]
        part = function(strip, weight, bias, strides, sides, dilations, groups)
        if result is None:
            shape = *part.shape[:_ROWS], height, part.shape[-1]
            order = part.dim_order()
            result = on_huge_pages(torch.empty_permuted(shape, order, dtype=x.dtype, device="cpu"))
        result[..., first : last + 1, :] = part
    return result


_FORMS: dict[Any, Any] = {
    functional.linear: _linear,
    functional.conv2d: _convolution,
    functional.conv3d: _convolution,
}
