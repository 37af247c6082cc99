"""What a linear layer or a convolution asks of a kernel."""

from dataclasses import dataclass

from ...tir.geometry import PAIRS, Geometry
from ..formats import Arithmetic
from .formula import Formula
from .frames import Frames


@dataclass(frozen=True)
class Layer(Geometry):
    """out = epilogue(prologue * weights). `bound` explains `margin`."""

    arithmetic: Arithmetic
    prologue: Formula
    epilogue: Formula
    margin: int
    frames: Frames

    @property
    def framed(self) -> bool:
        return self.frames != Frames()

    @property
    def pixels(self) -> int:
        return self.frames.out_size * super().pixels

    @property
    def windowed(self) -> bool:
        return self.framed or super().windowed

    @property
    def frame_channels(self) -> int:
        return self.channels // self.frames.window

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("weights", *self.prologue.operands, *self.epilogue.operands)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = dict(batch=self.batch, channels=self.channels, columns=self.columns)
        sizes |= {f"{name}_t": size for name, size in self.frames._asdict().items()}
        sizes |= {"frame_channels": self.frame_channels}
        return sizes | {"margin": self.margin} | self.by_axis(*PAIRS)
