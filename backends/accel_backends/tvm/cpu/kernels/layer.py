"""What a linear layer or a convolution asks of a kernel."""

from dataclasses import dataclass

from ...tir.geometry import PAIRS, Geometry
from ..formats import Arithmetic
from .formula import Formula


@dataclass(frozen=True)
class Layer(Geometry):
    """out = epilogue(prologue * weights). `bound` explains `margin`."""

    arithmetic: Arithmetic
    prologue: Formula
    epilogue: Formula
    margin: int

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("weights", *self.prologue.operands, *self.epilogue.operands)

    @property
    def sizes(self) -> dict[str, int]:
        sizes = dict(batch=self.batch, channels=self.channels, columns=self.columns)
        return sizes | {"margin": self.margin} | self.by_axis(*PAIRS)
