"""Every operator of the Relax function, as PyTorch computes it.

These fold what depends only on weights, run what no template covers, and serve on processors that
have no templates.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from accel import kv_cache
from accel.errors import UnsupportedError
from accel.sizes import SYMBOLIC

from . import cancellation, onednn
from .dtypes import torch_dtype, widened


def encode_argument(value: object) -> object:
    """An ATen operator's argument as JSON."""
    if isinstance(value, torch.dtype):
        value = widened(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": "cpu"}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if value is None or isinstance(value, (bool, int, float, str, *SYMBOLIC)):
        return value
    raise UnsupportedError(f"the tvm backend cannot store an argument of {type(value)}")


def _decode(value: Any, tensors: tuple[Tensor, ...]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    match value:
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"complex": parts}:
            return complex(*parts)
    return value


@functools.cache
def _operator(name: str) -> Callable[..., Any]:
    return attrgetter(name)(torch.ops)


def _aten(
    *tensors: Tensor,
    op: str,
    args: Any,
    kwargs: Any,
    item: int | None,
    flops: int,
    axes: Any = None,
) -> Tensor:
    named = {name: _decode(value, tensors) for name, value in kwargs.items()}
    result = _operator(op)(*_decode(args, tensors), **named)
    result = result if item is None else result[item]
    return result.permute(axes) if axes else result


def _channels_first(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return functools.wraps(function)(
        lambda x, *args, **attrs: function(x.movedim(-1, 1), *args, **attrs).movedim(1, -1)
    )


@_channels_first
def _convolution(
    x: Tensor, weight: Tensor, strides: list[int], padding: list[int], dilation: list[int], **_: Any
) -> Tensor:
    convolve = functional.conv2d if x.ndim == 4 else functional.conv3d
    return convolve(x, weight, None, strides, padding[: len(strides)], dilation)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, **settings: Any) -> Tensor:
    return kv_cache.attend(q, k, v, **settings, bias=None if bias is None else bias[0])


def _pad(x: Tensor, pad_width: list[int]) -> Tensor:
    axes = reversed(range(x.ndim))
    return functional.pad(x, [pad_width[2 * axis + side] for axis in axes for side in (0, 1)])


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "additive_mask": lambda keep: torch.where(keep, 0.0, -torch.inf).float(),
    "astype": lambda x, dtype: x.to(torch_dtype(dtype)),
    "attend": _attend,
    "broadcast_to": lambda x, shape: x.expand(shape),
    "causal_mask": lambda shape: torch.ones(shape, dtype=torch.bool, device="cpu").tril(),
    "clamp_max": lambda x, most: x.clamp_max(most),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "constant": lambda value: torch.tensor(value, dtype=torch.float32, device="cpu"),
    "copy": lambda x: x,
    "cross_attend": kv_cache.cross_attend,
    "divide": torch.div,
    "image.resize2d": _channels_first(lambda x, size, **_: functional.interpolate(x, size)),
    "matmul": torch.matmul,
    "multiply": torch.mul,
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.conv2d": _convolution,
    "nn.conv3d": _convolution,
    "nn.gelu": functional.gelu,
    "nn.gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "nn.group_norm": _channels_first(
        lambda x, gain, bias, num_groups, epsilon, **_: functional.group_norm(
            x, num_groups, gain, bias, epsilon
        )
    ),
    "nn.layer_norm": lambda x, gain, bias, epsilon, **_: functional.layer_norm(
        x, gain.shape, gain, bias, epsilon
    ),
    "nn.pad": _pad,
    "nn.relu": torch.relu,
    "nn.rms_norm": lambda x, gain, epsilon, **_: functional.rms_norm(x, gain.shape, gain, epsilon),
    "nn.silu": functional.silu,
    "normalize": lambda x, least: functional.normalize(x, dim=-1, eps=least),
    "onednn_attention": onednn.attention,
    "onednn_gain": lambda weight: weight.float().norm() / len(weight) ** 0.5,
    "onednn_layer": onednn.layer,
    "onednn_pack": onednn.pack,
    "permute_dims": lambda x, axes: x.permute(axes),
    "reshape": lambda x, shape: x.reshape(shape),
    "rotary": _rotary,
    "sigmoid": torch.sigmoid,
    "sin": torch.sin,
    "sqrt": torch.sqrt,
    "strided_slice": lambda x, axes, begin, end: x.narrow(axes[0], begin[0], end[0] - begin[0]),
    "subtract": torch.sub,
    "swap_pairs": lambda x: x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2),
    "torch": _aten,
    "watch_attention": onednn.attention_noise,
    "watch_centring": cancellation.centring,
    "watch_difference": cancellation.difference,
    "watch_layer": onednn.layer_noise,
    "watch_stored": cancellation.stored,
}
