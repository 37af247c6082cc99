"""The operators that Relax has too: the attributes that matter, and the shapes of their results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..tir.formula import OPERATORS

Shape = tuple[int, ...]

# Each has Relax's name, without "relax.".
STANDARD: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(OPERATORS, ()),
    "astype": ("dtype",),
    "broadcast_to": ("shape",),
    "concat": ("axis",),
    "image.resize2d": (
        "size",
        "layout",
        "method",
        "coordinate_transformation_mode",
        "rounding_method",
    ),
    "matmul": (),
    "nn.attention": ("scale",),
    "nn.attention_bias": ("scale",),
    "nn.conv2d": ("strides", "padding", "dilation", "data_layout"),
    "nn.conv3d": ("strides", "padding", "dilation", "data_layout"),
    "nn.group_norm": ("num_groups", "channel_axis", "axes", "epsilon"),
    "nn.layer_norm": ("axes", "epsilon"),
    "nn.pad": ("pad_width",),
    "nn.rms_norm": ("axes", "epsilon"),
    "permute_dims": ("axes",),
    "reshape": ("shape",),
    "strided_slice": ("axes", "begin", "end"),
}


def with_defaults(op: str, attrs: dict[str, Any]) -> dict[str, Any]:
    """As Relax completes them: a convolution takes channels first, and pads both sides alike."""
    if op.startswith("nn.conv"):
        rank, padding = len(attrs["strides"]), list(attrs["padding"])
        layout = attrs.get("data_layout", "NC" + "DHW"[-rank:])
        attrs = attrs | {"padding": padding * (2 * rank // len(padding)), "data_layout": layout}
    return {name: list(x) if type(x := attrs[name]) is tuple else x for name in STANDARD[op]}


def has_state(op: str, attrs: Mapping[str, Any]) -> bool:
    """The KV cache's operator does, and a custom one may. Each must run on every call."""
    return op == "attend" or (op == "torch" and not attrs["op"].startswith(("aten.", "prims.")))


def result_shape(op: str, shapes: Sequence[Shape], attrs: dict[str, Any]) -> Shape:
    return _RULES[op](*shapes, **attrs) if op in _RULES else shapes[0]


def _broadcast(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        pairs = [*itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)]
        if not all(a == 1 or b == 1 or a == b for a, b in pairs):
            raise ValueError(f"the shapes {shapes} do not broadcast")
        result = tuple([b if a == 1 else a for a, b in reversed(pairs)])
    return result


def _reshape(x: Shape, shape: Sequence[int]) -> Shape:
    if math.prod(x) != math.prod(shape):
        raise ValueError(f"{x} cannot be reshaped to {shape}")
    return tuple(shape)


def _with_size(x: Shape, axis: int, size: int) -> Shape:
    return (*x[:axis], size, *x[axis:][1:])


def _slice(x: Shape, axes: list[int], begin: list[int], end: list[int]) -> Shape:
    return _with_size(x, axes[0], end[0] - begin[0])


def _picture(batch: int, channels: int, size: Sequence[int], layout: str) -> Shape:
    return (batch, *size, channels) if layout.endswith("C") else (batch, channels, *size)


def _resize(x: Shape, size: list[int], layout: str, **_: Any) -> Shape:
    return _picture(x[0], x[layout.index("C")], size, layout)


def _convolution(
    x: Shape,
    weight: Shape,
    strides: list[int],
    padding: list[int],
    dilation: list[int],
    data_layout: str,
) -> Shape:
    sizes = x[1:-1] if data_layout.endswith("C") else x[2:]
    ends = padding[: len(sizes)], padding[len(sizes) :]
    axes = zip(sizes, weight[2:], strides, dilation, *ends, strict=True)
    size = [(n + a + b - gap * (taps - 1) - 1) // step + 1 for n, taps, step, gap, a, b in axes]
    return _picture(x[0], weight[0], size, data_layout)


_RULES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(OPERATORS, _broadcast),
    **dict.fromkeys(("nn.conv2d", "nn.conv3d"), _convolution),
    **dict.fromkeys(
        ("nn.attention", "nn.attention_bias"), lambda q, k, v, *_, scale: (*q[:-1], v[-1])
    ),
    "broadcast_to": lambda x, shape: _broadcast(x, tuple(shape)),
    "concat": lambda *parts, axis: _with_size(parts[0], axis, sum(x[axis] for x in parts)),
    "image.resize2d": _resize,
    "matmul": lambda x, y: (*_broadcast(x[:-2], y[:-2]), *x[-2:-1], *y[1:][-1:]),
    "nn.pad": lambda x, pad_width: tuple(
        map(sum, zip(x, pad_width[::2], pad_width[1::2], strict=True))
    ),
    "permute_dims": lambda x, axes: tuple([x[axis] for axis in axes]),
    "reshape": _reshape,
    "strided_slice": _slice,
}
