"""Dense layers and convolutions, and the padding and upsampling that those take in."""

from ..ir import Node
from .table import Call, Table

TABLE = Table()


def _with_bias(call: Call, product: Node, bias: Node | None) -> Node:
    return product if bias is None else call.emit("add", product, bias)


@TABLE.converts("linear")
def _linear(call: Call) -> Node | None:
    if len(call["weight"].shape) != 2:
        return None
    weight = call.emit.permute(call["weight"], [1, 0])
    return _with_bias(call, call.emit("matmul", call.x, weight), call["bias"])


def _pair(values: list[int]) -> list[int]:
    return list(values) * (2 // len(values))


@TABLE.converts("conv2d")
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


@TABLE.converts("pad", "constant_pad_nd")
def _pad(call: Call) -> Node | None:
    widths = list(call["pad"])
    if call.named.get("mode", "constant") != "constant" or call["value"] or min(widths) < 0:
        return None
    pairs = [widths[at : at + 2] for at in range(0, len(widths), 2)]
    pairs += [[0, 0]] * (len(call.shape) - len(pairs))
    return call.emit("nn.pad", call.x, pad_width=[width for pair in pairs[::-1] for width in pair])


@TABLE.converts("upsample_nearest2d")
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
