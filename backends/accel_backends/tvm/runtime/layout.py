"""The arithmetic of sizes and strides."""

import math
from collections.abc import Sequence

import torch


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_strides(shape: Sequence[int], strides: Sequence[int] | None = None) -> list[int]:
    """The strides, by default dense, with 0 for an axis of one element so that it broadcasts."""
    pairs = zip(shape, strides or dense_strides(shape), strict=True)
    return [stride * (size > 1) for size, stride in pairs]


def reshaped_strides(
    shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]
) -> tuple[int, ...] | None:
    """The strides that show the same memory in a new shape, or None if that takes a copy."""
    try:
        return torch.empty_strided(shape, strides, device="meta").view(tuple(new_shape)).stride()
    except (RuntimeError, ValueError):  # The second is for symbolic sizes.
        return None
