"""A few statistics of a call's inputs, which say whether a check on other inputs vouches for it.

Rounding errors grow with an input's outliers, and with what its neighbouring values have in common.
So a check vouches only for inputs of about the same size that are not much harder in either way.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

# Inputs may be this many doublings larger or smaller than those that were checked.
_SIZE_REACH = 4
# Normal noise has no peak higher than this many times its usual value.
_ORDINARY_CREST = 8
_SAMPLE = 96
# The sums of a sample's differences must fit in fp64.
_LARGEST_SUMMED = 1e300
# With fewer values, as in a batch of timesteps, only the largest one counts.
_FEW = 16
# From a sample of values, of their neighbours in a row and of those in a column, to differences.
_DIFFERENCES = np.array([[1.0, 0, 0], [1, -1, 0], [1, 0, -1]])
_ONES = np.ones(_SAMPLE)
# These hold pictures and sounds. Wider integers hold indices, whose size means nothing.
_QUANTITIES = (torch.uint8, torch.int8, torch.int16)
_INDICES = (torch.int32, torch.int64)


class Traits(NamedTuple):
    """One input's, each as a logarithm to base 2. Ordinary noise has 0 for all but `size`."""

    size: float  # Of the largest value.
    crest: float = 0.0  # The largest value over the usual one.
    # The usual value over the usual difference between neighbours, on the last two axes.
    row_smoothness: float = 0.0
    column_smoothness: float = 0.0
    wholeness: float = 0.0  # Whole numbers may give whole results, which must then be exact.


_FAR_HARDER = 64.0
# Special kinds of input. No float has these sizes, so each kind vouches only for itself.
_ZEROS, _CONSTANT, _NOT_FINITE = Traits(-3000.0), Traits(-2000.0), Traits(2000.0)
# Any indices vouch for equal ones, but not the other way round.
_EQUAL_INDICES, _ANY_INDICES = Traits(-4000.0), Traits(-4000.0, _FAR_HARDER)

InputStatistics = Sequence[Sequence[float]]


def statistics_of(tensors: Sequence[torch.Tensor]) -> InputStatistics:
    return [_traits(tensor) for tensor in tensors]


def reaches(checked: InputStatistics, other: InputStatistics, harder_by: float) -> bool:
    """Whether `other` is of like size, and at most so many doublings harder."""
    for known, new in zip(checked, other, strict=True):
        if abs(new[0] - known[0]) > _SIZE_REACH:
            return False
        if max(map(operator.sub, new[1:], known[1:])) > harder_by:
            return False
    return True


def is_flat(inputs: InputStatistics) -> bool:
    """Whether each input that holds quantities is one value throughout, as in a warm-up."""
    sizes = {size for size, *_ in inputs} - {_ANY_INDICES.size}
    return bool(sizes) and sizes <= {_ZEROS.size, _CONSTANT.size}


def _traits(x: torch.Tensor) -> Traits:
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj()).movedim(-1, 0)
    is_quantity = x.is_floating_point() or x.dtype in _QUANTITIES
    if x.numel() < 2 or not (is_quantity or x.dtype in _INDICES):
        return _ZEROS if is_quantity else _EQUAL_INDICES
    if not (is_contiguous := x.is_contiguous()):  # An expanded one may far exceed its memory.
        x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    if x.itemsize == 1 and x.is_floating_point():  # PyTorch only converts these.
        x = x.float()
    extremes = torch.aminmax(x) if is_contiguous else (x.amin(), x.amax())  # It would copy.
    low, high = extremes[0].item(), extremes[1].item()
    if not is_quantity:
        return _EQUAL_INDICES if low == high else _ANY_INDICES
    if not math.isfinite(low + high):
        return _NOT_FINITE
    if low == high:  # A list of equal values is often a timestep, which changes with each call.
        return _CONSTANT if low and x.ndim > 1 else _ZEROS
    peak, wholeness = max(-low, high), _FAR_HARDER * (low % 1 == high % 1 == 0)
    if x.numel() < _FEW:
        return Traits(math.log2(peak), wholeness=wholeness)
    sample = x.take(_places(x.shape, x.device))
    if sample.dtype is torch.bfloat16:  # NumPy lacks it.
        sample = sample.float()
    size = math.log2(peak)
    if peak > _LARGEST_SUMMED:
        sample, peak = sample / peak, 1.0
    sizes = np.abs(_DIFFERENCES.dot(sample.numpy(force=True)))
    # Zeros are exact, and would make every mask and every padded input seem hard.
    totals, counts = sizes.dot(_ONES).tolist(), np.sign(sizes).dot(_ONES).tolist()
    usual, in_row, in_column = [totals[i] / counts[i] if counts[i] else peak for i in range(3)]
    crest, log2 = peak / usual / _ORDINARY_CREST, math.log2
    return Traits(
        size,
        log2(max(crest, 1)),
        log2(max(usual / in_row, 1)),
        log2(max(usual / in_column, 1)),
        wholeness,
    )


@functools.lru_cache(maxsize=256)
def _places(shape: torch.Size, device: torch.device) -> torch.Tensor:
    """Random places, then their neighbours on the last axis, then those on the one before."""
    sizes = [1, *(size for size in shape if size > 1)]
    places = np.random.default_rng(0).integers(math.prod(sizes), size=_SAMPLE)

    def neighbours(size: int, stride: int) -> np.ndarray:
        is_last = places // stride % size == size - 1
        return places + np.where(is_last, -stride, stride) * (size > 1)

    rows = [places, neighbours(sizes[-1], 1), neighbours(sizes[-2], sizes[-1])]
    return torch.tensor(np.stack(rows), device=device)
