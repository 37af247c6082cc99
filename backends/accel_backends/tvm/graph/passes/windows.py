"""A convolution's geometry, once it has taken in the padding and upsampling before it."""

from typing import Any

from ..ir import Emitter, Node

_PLAIN_AXIS = {"window": 1, "stride": 1, "padding": 0}


def window_of(node: Node) -> tuple[Node, dict[str, Any]]:
    """What the convolution then reads, and its geometry, with "frames" if it needs a third axis."""
    source, attrs, window = node.args[0], node.attrs, node.args[1].shape[2:]
    padding = attrs["padding"][: len(window)]
    if source.op == "nn.pad" and source.only_user:
        widths = source.attrs["pad_width"]
        if not any(widths[:2] + widths[-2:]):
            source = source.args[0]
            padding = [own + more for own, more in zip(padding, widths[2:-2:2], strict=True)]
    plain = (window, attrs["strides"], attrs["dilation"]) == ((3, 3), [1, 1], [1, 1])
    upsampled = plain and padding == [1, 1] and source.op == "image.resize2d"
    if upsampled:
        source = source.args[0]
    axes = {
        "in_size": source.shape[1:-1],
        "out_size": node.shape[1:-1],
        "window": window,
        "stride": attrs["strides"],
        "padding": padding,
        "dilation": attrs["dilation"],
    }
    return source, (_of_clip(axes) if len(window) == 3 else axes) | {"upsampled": upsampled}


def _is_plain(axis: dict[str, int]) -> bool:
    return _PLAIN_AXIS.items() <= axis.items() and axis["in_size"] == axis["out_size"]


def _of_clip(axes: dict[str, Any]) -> dict[str, Any]:
    time, y = ({name: sizes[axis] for name, sizes in axes.items()} for axis in (0, 1))
    picture = {name: sizes[1:] for name, sizes in axes.items()}
    if not _is_plain(time) or not (time["in_size"] == 1 or _is_plain(y)):
        return picture | {"frames": time}
    # No window spans two frames or lines, so the frames can be taken as one tall picture.
    sizes = ((name, picture[name]) for name in ("in_size", "out_size"))
    return picture | {name: (time[name] * height, width) for name, (height, width) in sizes}


def picture_filters(emit: Emitter, weight: Node) -> Node:
    """Filters with any taps in time as further channels: (column, frame and channel, y, x)."""
    if len(weight.shape) < 5:
        return weight
    columns, channels, frames, *window = weight.shape
    return emit.reshape(
        emit.permute(weight, [0, 2, 1, 3, 4]), (columns, frames * channels, *window)
    )
