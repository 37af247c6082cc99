"""Products in bf16 by PyTorch's oneDNN, which uses a processor's matrix unit if it has one.

The plan keeps their weights packed. Each takes attributes that it does not need.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .cancellation import tally

_ops = torch.ops.mkldnn
# The packing suits about so many rows. One for each size would be a copy for each.
_USUAL_ROWS = 1024
# Rounding to bf16 has about this relative error. Its noise is judged on so many rows.
_ROUNDING, _SAMPLED_ROWS = 2**-9, 128


def pack(weight: Tensor, form: list[list[int]] | None) -> Tensor:
    """`form` is a convolution's padding, stride and dilation."""
    if form is None:
        return _ops._reorder_linear_weight(weight.flatten(1).bfloat16().contiguous(), _USUAL_ROWS)
    own = weight.to(torch.bfloat16, memory_format=torch.channels_last)
    return _ops._reorder_convolution_weight(own, *form, 1)


def layer(packed: Tensor, x: Tensor, form: list[list[int]] | None, **_: object) -> Tensor:
    """Channels come last."""
    x = x.to(torch.bfloat16, memory_format=torch.contiguous_format)
    if form is None:
        return _ops._linear_pointwise.default(x, packed, None, "none", [], "")
    convolve = _ops._convolution_pointwise.default
    return convolve(x.movedim(-1, 1), packed, None, *form, 1, "none", [], "").movedim(1, -1)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, **_: object) -> Tensor:
    # Softmax ignores the keys' common offset, which would take up bf16's few bits.
    q, k, v = (x.bfloat16().transpose(1, 2) for x in (q, k - k.mean(1, keepdim=True), v))
    return functional.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)


def layer_noise(gain: Tensor, x: Tensor, product: Tensor, result: Tensor, **_: object) -> Tensor:
    """The tally of a layer whose `result` follows its epilogue. `gain` is a column's usual norm."""
    noise = math.hypot(float(gain) * _usual(x), _usual(product))
    return tally(0.0, _ROUNDING * noise, _usual(result))


def attention_noise(q: Tensor, k: Tensor, scale: float, **_: object) -> Tensor:
    """The absolute error of the scores becomes a relative error of the result."""
    keys = _sample(k)
    scores = _usual(q) * _usual(keys - keys.mean(1, keepdim=True)) * scale * math.sqrt(q.shape[-1])
    return tally(0.0, _ROUNDING * math.hypot(scores, 1), 1.0)


def _sample(x: Tensor) -> Tensor:
    return x[:, :: x.shape[1] // _SAMPLED_ROWS | 1]


def _usual(x: Tensor) -> float:
    """The root mean square."""
    sample = _sample(x)
    return float(sample.norm()) / math.sqrt(sample.numel())
