"""GGUF's blocks as small integers, with a scale and an offset for each group of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from accel.protocol import Affine, Encoded

# For each block: its integers, and its groups' scales and offsets.
_Unpacked = tuple[Tensor, Tensor, Tensor | None]


def encoded(kind: str, data: Tensor) -> Encoded:
    """`data` has a row of bytes for each output."""
    if (form := _FORMS.get(kind)) is None or data.ndim != 2:
        return Encoded(kind, (data,))
    return Encoded(kind, (data,), functools.partial(_affine, form, data), form.group)


def _affine(form: _Form, data: Tensor) -> Affine:
    values, scales, offsets = form.unpack(data.view(torch.uint8).reshape(-1, form.bytes))
    parts = values, scales, torch.zeros_like(scales) if offsets is None else offsets
    return Affine(*(part.reshape(len(data), -1) for part in parts))


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Each run of bytes holds several runs of values, the first in its lowest bits."""
    runs = data.unflatten(1, (-1, run))
    fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, 2).flatten(1).view(torch.int8)


def _q4_0(blocks: Tensor) -> _Unpacked:
    return _fields(blocks[:, 2:], 16, 4) - 8, _half(blocks, 0), None


def _q8_0(blocks: Tensor) -> _Unpacked:
    return blocks[:, 2:].view(torch.int8), _half(blocks, 0), None


def _with_minima(blocks: Tensor, values: Tensor, middle: int) -> _Unpacked:
    """Twelve bytes hold six bits of a scale and of a minimum, for eight groups."""
    first, second, low = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([first & 63, low & 15 | first >> 6 << 4], 1) * _half(blocks, 0)
    minima = torch.cat([second & 63, low >> 4 | second >> 6 << 4], 1) * _half(blocks, 2)
    return values - middle, scales, middle * scales - minima


def _q4_k(blocks: Tensor) -> _Unpacked:
    return _with_minima(blocks, _fields(blocks[:, 16:], 32, 4), 8)


def _q5_k(blocks: Tensor) -> _Unpacked:
    values = _fields(blocks[:, 48:], 32, 4) | _fields(blocks[:, 16:48], 32, 1) << 4
    return _with_minima(blocks, values, 16)


def _q6_k(blocks: Tensor) -> _Unpacked:
    values = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    return values - 32, blocks[:, 192:208].view(torch.int8) * _half(blocks, 208), None


class _Form(NamedTuple):
    bytes: int  # Of a block.
    group: int
    unpack: Callable[[Tensor], _Unpacked]


_FORMS = {
    "Q4_0": _Form(18, 32, _q4_0),
    "Q8_0": _Form(34, 32, _q8_0),
    "Q4_K": _Form(144, 32, _q4_k),
    "Q5_K": _Form(176, 32, _q5_k),
    "Q6_K": _Form(210, 16, _q6_k),
}
