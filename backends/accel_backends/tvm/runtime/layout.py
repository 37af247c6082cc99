"""Stride arithmetic."""

import math
from collections.abc import Sequence

import torch


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reshaped_strides(
    shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]
) -> tuple[int, ...] | None:
    """The strides that show the same memory in a new shape, or None if that takes a copy."""
    try:
        return torch.empty_strided(shape, strides, device="meta").view(tuple(new_shape)).stride()
    except RuntimeError:
        return None
