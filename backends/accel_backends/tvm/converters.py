"""The ATen operators that become Relax's own. A converter returns None to leave one to PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from .ir import Emitter, Node, Shape
from .runtime.dtypes import COMPLEX


@dataclass(frozen=True)
class Call:
    """One use of an operator: its arguments by their schema's names, and its results' types."""

    emit: Emitter
    named: dict[str, Any]
    shapes: list[Shape]
    dtype: str

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    @property
    def x(self) -> Node:
        return next(iter(self.named.values()))

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def axis(self, name: str = "dim") -> int:
        return self[name] % max(len(self.x.shape), 1)

    def filled(self, shape: Shape, value: float) -> Node:
        return self.emit("broadcast_to", self.emit.constant(value), shape=list(shape))


Converter = Callable[[Call], Node | list[Node] | None]
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, any_dtype: bool = False) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        def floats_only(call: Call) -> Node | list[Node] | None:
            return converter(call) if call.dtype == "float32" else None

        CONVERTERS.update(dict.fromkeys(names, converter if any_dtype else floats_only))
        return converter

    return register


@converts("alias", "clone", "contiguous", "detach", "lift_fresh_copy", any_dtype=True)
@converts("to", "_to_copy", "type_as", any_dtype=True)
def _copy(call: Call) -> Node | None:
    if call.x.dtype != call.dtype and COMPLEX in (call.x.dtype, call.dtype):
        return None
    return call.emit.cast(call.x, call.dtype)


@converts("dropout", any_dtype=True)
def _dropout(call: Call) -> Node | None:
    return call.x if not call["train"] or call["p"] == 0 else None


@converts("view", "reshape", "_unsafe_view", "flatten", "unflatten", any_dtype=True)
@converts("squeeze", "unsqueeze", any_dtype=True)
def _reshape(call: Call) -> Node:
    return call.emit.reshape(call.x, call.shape)


@converts("expand", "expand_as", any_dtype=True)
def _expand(call: Call) -> Node:
    if call.x.shape == call.shape:
        return call.x
    return call.emit("broadcast_to", call.x, shape=list(call.shape))


@converts("permute", any_dtype=True)
def _permute(call: Call) -> Node:
    return call.emit.permute(call.x, [axis % len(call.shape) for axis in call["dims"]])


@converts("t", any_dtype=True)
def _matrix_transpose(call: Call) -> Node:
    return call.emit.permute(call.x, range(len(call.shape))[::-1])


@converts("mT", any_dtype=True)
def _batched_transpose(call: Call) -> Node:
    axes = list(range(len(call.shape)))
    return call.emit.permute(call.x, axes[:-2] + axes[-2:][::-1])


@converts("transpose", any_dtype=True)
def _transpose(call: Call) -> Node:
    swap = {call.axis("dim0"): call.axis("dim1"), call.axis("dim1"): call.axis("dim0")}
    return call.emit.permute(call.x, [swap.get(axis, axis) for axis in range(len(call.shape))])


@converts("slice", any_dtype=True)
def _slice(call: Call) -> Node | None:
    begin, end, _ = slice(call["start"], call["end"]).indices(call.x.shape[call.axis()])
    return call.emit.slice(call.x, call.axis(), begin, end) if call["step"] == 1 else None


@converts("select", any_dtype=True)
def _select(call: Call) -> Node:
    at = call["index"] % call.x.shape[call.axis()]
    return call.emit.reshape(call.emit.slice(call.x, call.axis(), at, at + 1), call.shape)


@converts("chunk", "split", "split_with_sizes", "unbind", any_dtype=True)
def _split(call: Call) -> list[Node]:
    axis = call.axis()
    sizes = [shape[axis] if len(shape) == len(call.x.shape) else 1 for shape in call.shapes]
    return [
        call.emit.reshape(call.emit.slice(call.x, axis, end - size, end), shape)
        for size, end, shape in zip(sizes, accumulate(sizes), call.shapes, strict=True)
    ]


@converts("cat")
def _concatenate(call: Call) -> Node:
    parts = [call.emit.cast(part, call.dtype) for part in call["tensors"]]
    return (
        call.emit("concat", *parts, axis=call["dim"] % len(call.shape)) if parts[1:] else parts[0]
    )


def _pointwise(op: str, call: Call) -> Node | None:
    if call.named.get("alpha", 1) != 1 or call.named.get("rounding_mode"):
        return None
    given = [call.x, call["other"]] if "other" in call.named else [call.x]
    if not any(isinstance(arg, Node) for arg in given):
        return None
    if call.named.get("approximate") == "tanh":
        op = "nn.gelu_tanh"
    return call.emit(
        op,
        *(
            call.emit.cast(arg, call.dtype) if isinstance(arg, Node) else call.emit.constant(arg)
            for arg in given
        ),
    )


for _name, _op in {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "sigmoid": "sigmoid",
    "silu": "nn.silu",
    "gelu": "nn.gelu",
    "relu": "nn.relu",
}.items():
    converts(_name)(functools.partial(_pointwise, _op))


def _with_bias(call: Call, product: Node, bias: Node | None) -> Node:
    return product if bias is None else call.emit("add", product, bias)


@converts("linear")
def _linear(call: Call) -> Node | None:
    if len(call["weight"].shape) != 2:
        return None
    weight = call.emit.permute(call["weight"], [1, 0])
    return _with_bias(call, call.emit("matmul", call.x, weight), call["bias"])


@converts("addmm")
def _add_product(call: Call) -> Node | None:
    if (call["alpha"], call["beta"]) != (1, 1):
        return None
    return _with_bias(call, call.emit("matmul", call["mat1"], call["mat2"]), call.x)


@converts("matmul", "mm")
def _product(call: Call) -> Node | None:
    left, right = call.named.values()
    return call.emit("matmul", left, right) if len(right.shape) == 2 else None


def _pair(values: list[int]) -> list[int]:
    return list(values) * (2 // len(values))


@converts("conv2d")
def _convolution(call: Call) -> Node | None:
    if call["groups"] != 1 or isinstance(call["padding"], str) or len(call.shape) != 4:
        return None
    product = call.emit(
        "nn.conv2d",
        call.x,
        call["weight"],
        strides=_pair(call["stride"]),
        padding=_pair(call["padding"]),
        dilation=_pair(call["dilation"]),
    )
    bias = call["bias"] and call.emit.reshape(call["bias"], (call.shape[1], 1, 1))
    return _with_bias(call, product, bias)


def _affine(call: Call, size: int) -> tuple[Node, Node]:
    return (
        call["weight"] or call.filled((size,), 1.0),
        call.named.get("bias") or call.filled((size,), 0.0),
    )


@converts("group_norm")
def _group_norm(call: Call) -> Node | None:
    if len(call.shape) < 3:
        return None
    return call.emit(
        "nn.group_norm",
        call.x,
        *_affine(call, call.shape[1]),
        num_groups=call["num_groups"],
        channel_axis=1,
        axes=list(range(2, len(call.shape))),
        epsilon=call["eps"],
    )


@converts("batch_norm", "_native_batch_norm_legit_no_training")
def _batch_norm(call: Call) -> Node | None:
    """With stored statistics it is a scale and a shift, which the layer before takes in."""
    if call.named.get("training") or call["running_mean"] is None:
        return None
    emit, (gain, bias) = call.emit, _affine(call, call.shape[1])
    variance = emit("add", call["running_var"], emit.constant(call["eps"]))
    scale = emit("divide", gain, emit.packed("sqrt", [variance], {}, variance.shape))
    shift = emit("subtract", bias, emit("multiply", call["running_mean"], scale))
    scale, shift = (
        emit.reshape(x, (*x.shape, *(1 for _ in call.shape[2:]))) for x in (scale, shift)
    )
    return emit("add", emit("multiply", call.x, scale), shift)


@converts("layer_norm")
def _layer_norm(call: Call) -> Node | None:
    if len(call["normalized_shape"]) != 1:
        return None
    affine = _affine(call, call.shape[-1])
    return call.emit("nn.layer_norm", call.x, *affine, axes=[-1], epsilon=call["eps"])


@converts("rms_norm")
def _rms_norm(call: Call) -> Node | None:
    if len(call["normalized_shape"]) != 1 or call["eps"] is None:
        return None
    gain, _ = _affine(call, call.shape[-1])
    return call.emit("nn.rms_norm", call.x, gain, axes=[-1], epsilon=call["eps"])


@converts("pad", "constant_pad_nd")
def _pad(call: Call) -> Node | None:
    widths = list(call["pad"])
    if call.named.get("mode", "constant") != "constant" or call["value"] or min(widths) < 0:
        return None
    pairs = [widths[at : at + 2] for at in range(0, len(widths), 2)]
    pairs += [[0, 0]] * (len(call.shape) - len(pairs))
    return call.emit("nn.pad", call.x, pad_width=[width for pair in pairs[::-1] for width in pair])


@converts("upsample_nearest2d")
def _upsample(call: Call) -> Node | None:
    scales = call.named.get("scale_factors") or [call.named.get(f"scales_{a}") for a in "hw"]
    if call.shape[2:] != tuple(2 * size for size in call.x.shape[2:]) or set(scales) - {None, 2}:
        return None
    return call.emit(
        "image.resize2d",
        call.x,
        size=list(call.shape[2:]),
        layout="NCHW",
        method="nearest_neighbor",
        coordinate_transformation_mode="asymmetric",
        rounding_method="floor",
    )


@converts("scaled_dot_product_attention")
def _attention(call: Call) -> Node | None:
    emit, (q, k, v) = call.emit, (call[name] for name in ("query", "key", "value"))
    if call["dropout_p"] or len(q.shape) != 4 or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return None
    mask = call["attn_mask"]
    if call["is_causal"]:
        size = q.shape[2], k.shape[2]
        mask = emit.packed("causal_mask", [], {"shape": size}, size, "bool")
    if mask is not None and mask.dtype == "bool":
        mask = emit.packed("additive_mask", [mask], {}, mask.shape)
    args = [emit.permute(tensor, [0, 2, 1, 3]) for tensor in (q, k, v)]
    if mask is not None:
        shape = (1,) * (4 - len(mask.shape)) + mask.shape
        mask = emit.reshape(mask, shape)
        args.append(emit("broadcast_to", mask, shape=[*shape[:3], k.shape[2]]))
    scale = 1 / math.sqrt(q.shape[3]) if call["scale"] is None else call["scale"]
    op = "nn.attention" if mask is None else "nn.attention_bias"
    return emit.permute(emit(op, *args, scale=scale), [0, 2, 1, 3])


@converts("accel.attend")
def _cached_attention(call: Call) -> Node:
    tensors = [call[name] for name in "qkv"]
    attrs = {name: call[name] for name in ("layer", "scale", "decoding")}
    return call.emit.packed("attend", tensors, attrs, call.shape)
