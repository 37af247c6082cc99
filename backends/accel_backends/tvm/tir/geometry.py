"""The sizes of the products, which every target's kernels and tuning tasks share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

Pair = tuple[int, int]
PAIRS = ("in_size", "out_size", "window", "stride", "padding", "dilation")


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """A convolution. A linear layer is a 1x1 convolution of one line.

    With two `parts` there are two products for each output column, as in GEGLU. `padding` is the
    top and left one, and `in_size` is taken before any upsampling. Tuning records are filed under
    these names, so they must not change.
    """

    batch: int
    channels: int
    columns: int
    in_size: Pair
    out_size: Pair
    parts: int = 1
    window: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    upsampled: bool = False

    @classmethod
    def of(cls, attrs: Mapping[str, Any], **others: Any) -> Self:
        """Take the geometry from among `attrs`, which may have been through JSON."""
        given = {field.name: attrs[field.name] for field in fields(Geometry) if field.name in attrs}
        given |= {name: tuple(given[name]) for name in PAIRS if name in given}
        return cls(**given, **others)

    @property
    def pixels(self) -> int:
        return self.out_size[0] * self.out_size[1]

    @property
    def taps(self) -> int:
        return self.window[0] * self.window[1]

    @property
    def windowed(self) -> bool:
        """Whether it is more than a matrix product of the pixels in their order in memory."""
        plain = 1, (1, 1), (0, 0), self.out_size
        return (self.taps, self.stride, self.padding, self.in_size) != plain

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.pixels, self.columns

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.pixels * self.columns * self.parts * self.channels * self.taps

    def by_axis(self, *pairs: str) -> dict[str, int]:
        """Some pairs as a kernel's arguments, such as "stride_y" and "stride_x"."""
        return {f"{name}_{'yx'[i]}": getattr(self, name)[i] for name in pairs for i in (0, 1)}


class AttentionShape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
