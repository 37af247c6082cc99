"""The error bound's tallies for subtractions that PyTorch computes. See `cpu/bound.py`.

Each takes `most_magnified`: how many times larger than what is left a value may be.
"""

import math

import torch
from torch import Tensor

# The kernels' own tallies use these too.
# One result in this many may be faint, and so many of normal values are under this many deviations.
ONE_IN, QUANTILE = 8, 0.16
# A run of neighbouring results is drowned if this many eighths of it are faint.
DROWNED_EIGHTHS = 5
_SAMPLE = 4096


def tally(faint: Tensor | float, noise: Tensor | float = 0.0, size: Tensor | float = 0.0) -> Tensor:
    """In the order of a kernel's. What is not finite measures nothing."""
    squares = [-float(x) * float(x) for x in (noise, size)]
    squares = squares if math.isfinite(sum(squares)) else [0.0, 0.0]
    return torch.tensor([float(faint), 0.0, 0.0, *squares], dtype=torch.float64, device="cpu")


def difference(a: Tensor, b: Tensor, most_magnified: int, **_: object) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    # A large prime stride spreads the sample over every axis.
    places = torch.arange(min(a.numel(), _SAMPLE), device="cpu") * 1_000_003 % a.numel()
    a, b = a.take(places), b.take(places)
    faint = (a - b).abs() * (most_magnified / QUANTILE) < a.abs()
    return tally(faint.sum() * ONE_IN - len(places), a.hypot(b).norm(), (a - b).norm())


def centring(
    x: Tensor, axes: list[int], epsilon: float, most_magnified: int, groups: int = 0, **_: object
) -> Tensor:
    x = x.reshape(len(x), groups, -1) if groups else x
    mean = x.mean(axes)
    # Far quicker than `var`. Where it is inexact, the variance is much too small anyway.
    variance = (x.square().mean(axes) - mean.square()).clamp_min(0)
    shares = _shares(mean, variance + epsilon, most_magnified)
    faint = torch.inf if shares.max() * 8 > DROWNED_EIGHTHS else _faint(shares)
    offset = float(shares.norm()) * most_magnified * ONE_IN / math.sqrt(shares.numel())
    return tally(faint, math.hypot(offset, 1), 1.0)


def stored(mean: Tensor, variance: Tensor, most_magnified: int, **_: object) -> Tensor:
    """A batch norm's dead channels have no variance either, so no single one decides."""
    return tally(_faint(_shares(mean, variance, most_magnified)))


def _shares(mean: Tensor, variance: Tensor, most_magnified: int) -> Tensor:
    """How many of the results would be faint."""
    return (mean.abs() / (variance.sqrt() * (most_magnified * ONE_IN))).nan_to_num().clamp_max(1)


def _faint(shares: Tensor) -> Tensor:
    return (shares * ONE_IN - 1).sum()
