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
# A clip's inner layers have many weights and few pixels. There the direct product is about as fast,
# in a quarter of the memory. Transformed weights may be this many times a layer's input and result.
MAX_WEIGHT_RATIO, SMALL_WEIGHTS = 16, 8 * MIB
# Below this the transforms cost more than they save.
MIN_WINOGRAD_CHANNELS = 16


def _bytes(scheme: str, arithmetic: Arithmetic, filters: int) -> int:
    return SCHEMES[scheme].points ** 2 * filters * 4 // VALUES_PER_WORD[arithmetic]


def fits(tile: str, arithmetic: Arithmetic, filters: int, upsampled: bool) -> bool:
    """Whether so many 3x3 filters stay within the tile's limit once they are transformed."""
    return _bytes(tile + "up" * upsampled, arithmetic, filters) <= WEIGHT_LIMITS[arithmetic][tile]


def _outweighs_its_clip(scheme: str, layer: Layer) -> bool:
    values = layer.batch * layer.pixels * (layer.frame_channels + layer.columns)
    most = max(MAX_WEIGHT_RATIO * 4 * values, SMALL_WEIGHTS)
    return layer.framed and _bytes(scheme, layer.arithmetic, layer.channels * layer.columns) > most


def usable_schemes(layer: Layer) -> list[str | None]:
    """The default comes first. None is the direct product.

    A picture's default ignores its size, so that all sizes share the packed weights.
    """
    if (layer.window, layer.stride, layer.dilation) != ((3, 3), (1, 1), (1, 1)):
        return [None]
    fitting = [
        tile + "up" * layer.upsampled
        for tile in WEIGHT_LIMITS[layer.arithmetic]
        if fits(tile, layer.arithmetic, layer.channels * layer.columns, layer.upsampled)
    ]
    if layer.upsampled:
        return [*fitting] or ["f2up"]
    if fitting and _outweighs_its_clip(fitting[0], layer):
        return [None, *fitting]
    return [None, *fitting] if layer.channels < MIN_WINOGRAD_CHANNELS else [*fitting, None]
