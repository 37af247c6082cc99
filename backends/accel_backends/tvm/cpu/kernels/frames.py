"""The time axis of a 3-D convolution.

Each frame of the result is a 2-D convolution, whose channels are those of all the frames in its
window, end to end. A clip's rows are its pixels, frame after frame. A picture has one frame.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from ...tir.builder import Expr, index, loop
from .thread import Worker, least, let


class Frames(NamedTuple):
    """As `Geometry` has them for the other two axes."""

    in_size: int = 1
    out_size: int = 1
    window: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


class Frame(NamedTuple):
    """A frame of a window. One in the padding has the pixels of the nearest real one."""

    first_pixel: Expr
    first_channel: Expr
    is_real: Expr


@contextmanager
def window_frames(worker: Worker, out_frame: Expr | None) -> Iterator[Frame]:
    """Loop over the frames that one frame of the result reads. None stands for a picture."""
    if out_frame is None:
        yield Frame(0, 0, tirx.const(True))
        return
    n = worker.sizes
    with loop(n.window_t) as tap:
        frame = let(out_frame * n.stride_t - n.padding_t + tap * n.dilation_t)
        real = let(least(tirx.max(frame, index(0)), n.in_size_t - 1))
        yield Frame(
            let(real * n.in_size_y * n.in_size_x), let(tap * n.frame_channels), frame == real
        )
