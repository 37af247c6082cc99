"""Refusing a call that cannot fit in memory, where the system would end the process instead."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from accel.dispatch.contexts import CallContext
from accel.errors import AccelError, UnsupportedError
from accel.guard.versions import bytes_to_move
from accel.model.components import is_matrix
from accel.protocol import Executable, Precision
from accel.support import memory
from accel.support.files import free_disk_bytes
from accel.support.memory import GIB

# A build needs at least eager's memory over this factor. If even that is not free, none is made.
_MOST_SAVED = 4
# Python's variables keep tensors after their last use in the graph.
_EAGER_MARGIN = 1.125
# The reference's results are kept, and comparing may copy both them and the build's.
_COMPARED_COPIES = 3
_AUTOENCODER_PARTS = ("encoder", "decoder")


class InsufficientMemoryError(AccelError):
    """The call would not fit in memory eagerly either."""


def require_before_build(context: CallContext) -> None:
    _require(context, context.capture.peak_bytes // _MOST_SAVED)


def require_to_run(context: CallContext, executable: Executable) -> None:
    _require(context, _working_bytes(context, executable))


def require_to_check(context: CallContext, executable: Executable, may_spill: bool = True) -> None:
    """The reference runs before the build or after it, so only the larger of the two counts."""
    reserve = spilling_reserve(context) if may_spill else 0
    reference = reserve or _widened(context, _eager_bytes(context))
    results = 4 * sum(math.prod(shape) for shape, _ in context.capture.outputs)
    _require(
        context, max(reference, _working_bytes(context, executable) + _COMPARED_COPIES * results)
    )


def spilling_reserve(context: CallContext) -> int:
    """What the reference needs if it spills to disk. 0 if it need not, or cannot."""
    whole, store = _widened(context, _eager_bytes(context)), context.store
    if whole <= memory.ALWAYS_FITS or context.device.type != "cpu" or whole <= memory.free_bytes():
        return 0
    # An operator's result, and a copy of that or of its input.
    reserve = _widened(context, 2 * context.capture.largest_bytes)
    has_disk = not store.is_read_only and 2 * whole <= free_disk_bytes(store.cache_dir)
    return reserve if reserve < whole and has_disk else 0


def require_to_fall_back(context: CallContext) -> None:
    _require(context, _eager_bytes(context))


def has_memory_for_weights(
    weights: Sequence[torch.Tensor], precision: Precision, needs_copies: bool
) -> bool:
    """Regions pack their weights one at a time, so none of them would see the total."""
    # Quantised ones keep copies only as far as there is room.
    plain = (each for each in weights if type(each) is torch.nn.Parameter)
    weights = [each for each in plain if is_matrix(each) and each.is_cpu]
    packed = sum(each.numel() for each in weights) * (4 if precision == "fp32" else 2)
    needed = packed * needs_copies + bytes_to_move(weights)
    return needed <= memory.ALWAYS_FITS or needed + memory.ALWAYS_FITS <= memory.free_bytes()


def _eager_bytes(context: CallContext) -> int:
    return int(context.capture.peak_bytes * _EAGER_MARGIN)


def _widened(context: CallContext, needed: int) -> int:
    """The reference of a 16-bit model widens all values, and one layer's weights at a time."""
    if not context.half_dtypes:
        return needed
    weights = context.state.snapshot.weights
    return 2 * (needed + max((weight.nbytes for weight in weights), default=0))


def _working_bytes(context: CallContext, executable: Executable) -> int:
    return getattr(executable, "working_bytes", None) or _eager_bytes(context)


def _require(context: CallContext, needed: int) -> None:
    # A GPU that runs out of memory raises an error of its own.
    if needed <= memory.ALWAYS_FITS or context.device.type != "cpu":
        return
    if needed <= (free := memory.free_bytes()):
        return
    if (eager := _eager_bytes(context)) <= free:
        raise UnsupportedError("there is too little free memory to check or run its build")
    tiling = (
        "Call `pipe.vae.enable_tiling()`, or use"
        if context.name.removeprefix("vae.") in _AUTOENCODER_PARTS
        else "Use"
    )
    raise InsufficientMemoryError(
        f"{context.description} needs about {eager / GIB:.1f} GiB of memory, and "
        f"{free / GIB:.1f} GiB is free. {tiling} a smaller size or batch."
    )
