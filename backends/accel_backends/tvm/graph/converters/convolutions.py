"""Convolutions. One of a line becomes that of a picture one pixel high."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...runtime.layout import ceil_div
from ..ir import Emitter, Node
from .table import Call, Table

TABLE = Table()
# Each group is a layer of its own. PyTorch is as fast with fewer outputs, or fewer inputs to each.
MIN_GROUP_COLUMNS, MIN_GROUP_INPUTS = 32, 512


def _per_axis(call: Call, name: str) -> list[int]:
    """A list of one number holds for every axis."""
    return list(call[name]) * ((len(call["weight"].shape) - 2) // len(call[name]))


def _padded(emit: Emitter, x: Node, widths: Sequence[Sequence[int]]) -> Node:
    """Zeros before and after each axis that follows the channels."""
    flat = [0, 0, 0, 0, *(width for pair in widths for width in pair)]
    return emit("nn.pad", x, pad_width=flat) if any(flat) else x


def _convolve(emit: Emitter, x: Node, weight: Node, **geometry: list[int]) -> Node:
    if len(x.shape) > 3:
        return emit(f"nn.conv{len(x.shape) - 2}d", x, weight, **geometry)

    def picture(line: Node) -> Node:
        if line.op == "nn.pad" and not any(line.attrs["pad_width"][:4]):  # It can then be fused.
            return _padded(emit, picture(line.args[0]), [(0, 0), line.attrs["pad_width"][4:]])
        return emit.reshape(line, (*line.shape[:2], 1, line.shape[2]))

    geometry = {name: [int(name != "padding"), *each] for name, each in geometry.items()}
    result = _convolve(emit, picture(x), picture(weight), **geometry)
    return emit.reshape(result, (*result.shape[:2], result.shape[3]))


def _with_bias(emit: Emitter, product: Node, bias: Node | None) -> Node:
    if bias is None:
        return product
    return emit("add", product, emit.reshape(bias, (-1, *(1 for _ in product.shape[2:]))))


def _without_idle_taps(call: Call, x: Node, padding: list[int]) -> tuple[Node, Node, list[int]]:
    """A lone frame meets one tap in time. The others, as of a causal layer, meet only padding."""
    emit, weight = call.emit, call["weight"]
    inner, widths = (x.args[0], x.attrs["pad_width"]) if x.op == "nn.pad" else (x, [0] * 10)
    tap, between = divmod(padding[0] + widths[4], _per_axis(call, "dilation")[0])
    if (inner.shape[2], call.shape[2]) != (1, 1) or any(widths[:4]):
        return x, weight, padding
    if between or tap >= weight.shape[2]:
        return x, weight, padding
    x = _padded(emit, inner, [(0, 0), widths[6:8], widths[8:]])
    return x, emit.slice(weight, 2, tap, tap + 1), [0, *padding[1:]]


def _forward(call: Call) -> Node:
    emit, x, weight, dilation = call.emit, call.x, call["weight"], _per_axis(call, "dilation")
    if isinstance(call["padding"], str):
        spans = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
        totals = [span * (call["padding"] == "same") for span in spans]
        x, padding = _padded(emit, x, [(0, n % 2) for n in totals]), [n // 2 for n in totals]
    else:
        padding = _per_axis(call, "padding")
    if len(x.shape) == 5:
        x, weight, padding = _without_idle_taps(call, x, padding)
    strides = _per_axis(call, "stride")
    product = _convolve(emit, x, weight, strides=strides, padding=padding, dilation=dilation)
    return _with_bias(emit, product, call["bias"])


def _grouped(call: Call) -> Node | None:
    emit, count = call.emit, call["groups"]
    columns, inputs = call.shape[1] // count, math.prod(call["weight"].shape[1:])
    if columns < MIN_GROUP_COLUMNS or inputs < MIN_GROUP_INPUTS or not call["weight"].fixed:
        return None

    def group(number: int) -> Node:
        def part(whole: Node, axis: int) -> Node:
            width = whole.shape[axis] // count
            return emit.slice(whole, axis, number * width, (number + 1) * width)

        weights = {name: call[name] and part(call[name], 0) for name in ("weight", "bias")}
        return _forward(replace(call, named=call.named | weights | {"input": part(call.x, 1)}))

    return emit("concat", *map(group, range(count)), axis=1)


def _aligned(call: Call, strides: list[int]) -> tuple[Node, list[int]]:
    """The weights, filled with zeros to whole strides, and the padding that goes with them.

    Zeros go in front where that makes the padding whole strides too, so no result is cut off.
    """
    widths, padding, window = [], [], call["weight"].shape[2:]
    for taps, stride, cut in zip(window, strides, _per_axis(call, "padding"), strict=True):
        spare = -taps % stride
        front = -cut % stride if -cut % stride <= spare else 0
        widths.append((front, spare - front))
        padding.append(cut + front)
    return _padded(call.emit, call["weight"], widths), padding


def _phase_filters(emit: Emitter, weight: Node, strides: list[int]) -> Node:
    """From (channel, column, *taps) to (phase and column, channel, *that phase's taps reversed)."""
    channels, columns, *window = weight.shape
    pairs = [(size // stride, stride) for size, stride in zip(window, strides, strict=True)]
    weight = emit.reshape(weight, (channels, columns, *(size for pair in pairs for size in pair)))
    tap_axes = range(2, len(weight.shape), 2)
    for axis in tap_axes:
        taps = [emit.slice(weight, axis, at, at + 1) for at in range(weight.shape[axis])]
        weight = emit("concat", *taps[::-1], axis=axis) if taps[1:] else weight
    weight = emit.permute(weight, [*(axis + 1 for axis in tap_axes), 1, 0, *tap_axes])
    return emit.reshape(weight, (math.prod(strides) * columns, channels, *(n for n, _ in pairs)))


def _shuffled(emit: Emitter, phases: Node, strides: list[int]) -> Node:
    """Move each pixel's phases from its channels to its neighbourhood, with channels last."""
    (batch, _, *sizes), rank = phases.shape, len(strides)
    last = emit.permute(phases, [0, *range(2, rank + 2), 1])
    apart = emit.reshape(last, (batch, *sizes, *strides, -1))
    paired = (axis + side for axis in range(1, rank + 1) for side in (0, rank))
    grown = (size * stride for size, stride in zip(sizes, strides, strict=True))
    joined = emit.reshape(emit.permute(apart, [0, *paired, 2 * rank + 1]), (batch, *grown, -1))
    return emit.permute(joined, [0, rank + 1, *range(1, rank + 1)])


def _transposed(call: Call) -> Node | None:
    """Along each axis, and before the padding is cut off, the result at `q * stride + phase` is

        Σ_j x[q - j] weight[j * stride + phase]

    which is a plain convolution for each phase.
    """
    emit, bias, strides = call.emit, call["bias"], _per_axis(call, "stride")
    if not call["weight"].fixed or set(call["dilation"]) != {1}:
        return None
    weight, padding = _aligned(call, strides)
    filters, widths, begins = _phase_filters(emit, weight, strides), [], []
    sizes = call.x.shape[2:], call.shape[2:], filters.shape[2:], strides, padding
    for size, wanted, taps, stride, cut in zip(*sizes, strict=True):
        skipped = min(cut // stride, taps - 1)
        widths.append((taps - 1 - skipped, max(ceil_div(cut + wanted, stride) - size, 0)))
        begins.append(cut - skipped * stride)
    ones, zeros = [1] * len(strides), [0] * len(strides)
    x = _padded(emit, call.x, widths)
    phases = _convolve(emit, x, filters, strides=ones, padding=zeros, dilation=ones)
    bias = bias and emit("broadcast_to", bias, shape=[math.prod(strides), *bias.shape])
    result = _shuffled(emit, _with_bias(emit, phases, bias), strides)
    for axis, begin in enumerate(begins, 2):
        result = emit.slice(result, axis, begin, begin + call.shape[axis])
    return result


@TABLE.converts("conv1d", "conv2d", "conv3d", "convolution")
@TABLE.converts("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _convolution(call: Call) -> Node | None:
    if len(call.shape) != len(call["weight"].shape):
        return None
    if call.named.get("transposed", "output_padding" in call.named):
        return _transposed(call) if call["groups"] == 1 else None
    return _forward(call) if call["groups"] == 1 else _grouped(call)
