"""What a linear layer or a convolution asks of a kernel."""

from dataclasses import dataclass

from ...tir.formula import Formula
from ..formats import Arithmetic

Pair = tuple[int, int]
GEOMETRY = ("in_size", "out_size", "window", "stride", "padding", "dilation")


@dataclass(frozen=True)
class Layer:
    """out = epilogue(prologue * weights). A linear layer is a 1x1 convolution of one line.

    With two `parts`, the epilogue gets two products for each output column, as in GEGLU.
    `padding` is the top and left one; the rest follows from the sizes. `bound` explains `margin`.
    """

    arithmetic: Arithmetic
    prologue: Formula
    epilogue: Formula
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
    margin: int = 0

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("weights", *self.prologue.operands, *self.epilogue.operands)

    @property
    def pixels(self) -> int:
        return self.out_size[0] * self.out_size[1]

    @property
    def taps(self) -> int:
        return self.window[0] * self.window[1]

    @property
    def windowed(self) -> bool:
        """Whether it is more than a matrix product of the pixels as they lie."""
        return (self.taps, self.stride, self.in_size) != (1, (1, 1), self.out_size)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.pixels, self.columns

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.pixels * self.columns * self.parts * self.channels * self.taps

    @property
    def sizes(self) -> dict[str, int]:
        sizes = dict(batch=self.batch, channels=self.channels, columns=self.columns)
        sizes["margin"] = self.margin
        for name in GEOMETRY:
            sizes[f"{name}_y"], sizes[f"{name}_x"] = getattr(self, name)
        return sizes
