"""Which of Winograd's schemes can serve a convolution."""

from ..formats import VALUES_PER_WORD, Arithmetic
from ..schemes import SCHEMES
from .layer import Layer

MIB = 2**20
# Larger tiles multiply less but enlarge the weights, so each has a limit on one layer's bytes.
WEIGHT_LIMITS = {
    "int8": {"f2": 128 * MIB},
    "int16": {"f4": 96 * MIB, "f2": 128 * MIB},
    "fp32": {"f4": 40 * MIB, "f2": 64 * MIB},
}
# Below this the transforms cost more than they save.
MIN_WINOGRAD_CHANNELS = 16


def fits(tile: str, arithmetic: Arithmetic, filters: int, upsampled: bool) -> bool:
    """Whether so many 3x3 filters stay within the tile's limit once they are transformed."""
    points = SCHEMES[tile + "up" * upsampled].points ** 2
    return points * filters * 4 // VALUES_PER_WORD[arithmetic] <= WEIGHT_LIMITS[arithmetic][tile]


def usable_schemes(layer: Layer) -> list[str | None]:
    """The default comes first. None is the direct product.

    The default ignores the picture's size, so that all sizes share the packed weights.
    """
    if (layer.window, layer.stride, layer.dilation) != ((3, 3), (1, 1), (1, 1)):
        return [None]
    fitting: list[str | None] = [
        tile + "up" * layer.upsampled
        for tile in WEIGHT_LIMITS[layer.arithmetic]
        if fits(tile, layer.arithmetic, layer.channels * layer.columns, layer.upsampled)
    ]
    if layer.upsampled:
        return fitting or ["f2up"]
    return [None, *fitting] if layer.channels < MIN_WINOGRAD_CHANNELS else [*fitting, None]
