"""The products as cuBLAS, cuDNN and PyTorch's attention compute them, on our own layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.library import OPERATORS


def layer(weights: Tensor, x: Tensor, form: Mapping[str, Any]) -> Tensor:
    """The product without its epilogue, as (batch, pixel, part * column)."""
    weights = weights.flatten(0, 1)
    if not form["windowed"]:
        return functional.linear(x, weights)
    filters = weights.unflatten(1, (*form["window"], -1)).movedim(-1, 1)
    picture = x.unflatten(1, form["in_size"]).movedim(-1, 1)
    if form["upsampled"]:
        picture = functional.interpolate(picture, scale_factor=2.0)
    geometry = (form[name] for name in ("out_size", "stride", "window", "dilation", "padding"))
    # PyTorch pads both ends alike, and the far end may need more.
    below, right = (
        max((out - 1) * stride + (window - 1) * dilation + 1 - size - 2 * padding, 0)
        for size, out, stride, window, dilation, padding in zip(
            picture.shape[2:], *geometry, strict=True
        )
    )
    if below or right:
        picture = functional.pad(picture, (0, right, 0, below))
    out = functional.conv2d(
        picture, filters, None, form["stride"], form["padding"], form["dilation"]
    )
    return out[..., : form["out_size"][0], : form["out_size"][1]].movedim(1, -1).flatten(1, 2)


def attention(tensors: Sequence[Tensor], form: Mapping[str, Any]) -> Tensor:
    """`tensors` are the queries, keys and values, and any mask."""
    split = [x.unflatten(2, (form["heads"], -1)) for x in tensors[:3]]
    for mask in tensors[3:]:
        # A finite value must stay finite in the queries' dtype, or a row might see no key.
        lowest = torch.finfo(split[0].dtype).min
        mask = torch.where(mask.isinf(), mask, mask.float().clamp_min(lowest))
        split.append(mask.to(split[0].dtype).unflatten(1, form["rows"]))
    return OPERATORS["nn.attention"](*split, scale=form["scale"]).flatten(2)
