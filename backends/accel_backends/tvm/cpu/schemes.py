"""Winograd's minimal filtering schemes for 3-tap filters: y = Aᵀ[(G g) ⊙ (Bᵀ d)]."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Scheme:
    """The three matrices for one axis. Tiles start `step` input pixels apart."""

    input_transform: np.ndarray
    filter_transform: np.ndarray
    output_transform: np.ndarray
    step: int

    @property
    def points(self) -> int:
        return self.input_transform.shape[0]

    @property
    def span(self) -> int:
        return self.input_transform.shape[1]

    @property
    def outputs(self) -> int:
        return self.output_transform.shape[0]

    @property
    def filter_gains(self) -> np.ndarray:
        """How much larger than its taps a filter is at each point, if they are unrelated."""
        return np.linalg.norm(self.filter_transform, axis=1)

    @property
    def noise_shares(self) -> np.ndarray:
        """What each point's squared noise adds to an average output's, for taps of size 1."""
        return (self.output_transform**2).mean(axis=0) * self.filter_gains**2

    def executed_flops(self, flops: int) -> int:
        """How many it takes for a 3x3 convolution whose definition has `flops`."""
        return flops * self.points**2 // (9 * self.outputs**2)


def _toom_cook(points: list[float], upsampled: bool = False) -> Scheme:
    size = len(points) + 1

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    inputs, filters, outputs = np.linalg.inv(powers(size)).T, powers(3), powers(size - 2).T
    if upsampled:
        # A padded tile of a doubled picture reads a, b, b, c, c, d. That zeroes the point -1.
        inputs = inputs @ np.eye(size // 2 + 1)[(np.arange(size) + 1) // 2]
    inputs = inputs.round(12)
    needed = inputs.any(axis=1)
    inputs, filters, outputs = inputs[needed], filters[needed], outputs[:, needed]
    # A coefficient of 1 in each row saves a multiplication at run time.
    largest = np.take_along_axis(inputs, np.abs(inputs).argmax(axis=1, keepdims=True), axis=1)
    step = (size - 2) // (2 if upsampled else 1)
    return Scheme(inputs / largest, filters * largest, outputs, step)


# The points 5/8 and 3/2 have under half the rounding error of the usual 1 and 2.
# The "up" schemes include a nearest-neighbour doubling of the input.
SCHEMES = {
    "f2": _toom_cook([0, 1, -1]),
    "f4": _toom_cook([0, 0.625, -0.625, 1.5, -1.5]),
    "f2up": _toom_cook([0, 1, -1], upsampled=True),
    "f4up": _toom_cook([0, 1, -1, 0.5, -0.5], upsampled=True),
}
