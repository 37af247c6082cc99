"""Dense layers, and the padding and upsampling that convolutions take in."""

from ..ir import Node
from .table import Call, Table

TABLE = Table()


@TABLE.converts("linear")
def _linear(call: Call) -> Node | None:
    if len(call["weight"].shape) != 2:
        return None
    product = call.emit("matmul", call.x, call.emit.permute(call["weight"], [1, 0]))
    return call.emit("add", product, call["bias"]) if call["bias"] else product


@TABLE.converts("pad", "constant_pad_nd")
def _pad(call: Call) -> Node | None:
    widths = list(call["pad"])
    if call.named.get("mode", "constant") != "constant" or call["value"] or min(widths) < 0:
        return None
    pairs = [widths[at : at + 2] for at in range(0, len(widths), 2)]
    pairs += [[0, 0]] * (len(call.shape) - len(pairs))
    return call.emit("nn.pad", call.x, pad_width=[width for pair in pairs[::-1] for width in pair])


@TABLE.converts("upsample_nearest2d", "_upsample_nearest_exact2d")
def _upsample(call: Call) -> Node | None:
    """The two agree on a doubling."""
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
