"""A layer's product as plain TensorIR, under a schedule that meta-schedule found.

Its sizes are constants and its tensors dense and fp32, so pointwise kernels run the layer's
prologue before it and its epilogue after it. Columns are split into panels:

    out[pixel][panel][column] = Σ x[pixel + tap][channel] weights[panel][tap][channel][column]
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import te, tirx

from ...tir.builder import Expr
from ...tir.geometry import Geometry
from ..isa import InstructionSet
from .launch import Launch
from .layer import Layer
from .thread import Worker


@dataclass(frozen=True)
class Anchor(Geometry):
    """Meta-schedule's word for a fused operator's product. A panel has `width` columns."""

    width: int

    @classmethod
    def of_layer(cls, isa: InstructionSet, layer: Layer) -> Anchor:
        width = next(w for w in (isa.panel, isa.lanes, layer.columns) if layer.columns % w == 0)
        line = 1, layer.batch * layer.pixels
        dense = {"batch": 1, "in_size": line, "out_size": line, "dilation": (1, 1)}
        return cls.of(vars(layer) | ({} if layer.windowed else dense), width=width)

    @property
    def panels(self) -> int:
        return self.columns // self.width

    def function(self) -> tirx.PrimFunc:
        x = te.placeholder((self.batch, *self.in_size, self.channels), name="x")
        weights = te.placeholder(
            (self.panels, *self.window, self.channels, self.width), name="weights"
        )
        padded = self._padded(x)
        taps = [te.reduce_axis((0, n), name) for n, name in zip(self.window, "uv", strict=True)]
        channel = te.reduce_axis((0, self.channels), "channel")

        def product(batch: Expr, y: Expr, x: Expr, panel: Expr, column: Expr) -> Expr:
            at = (p * self.stride[i] + taps[i] * self.dilation[i] for i, p in enumerate((y, x)))
            term = padded[batch, *at, channel] * weights[panel, *taps, channel, column]
            return te.sum(term, axis=[*taps, channel])

        out = te.compute((self.batch, *self.out_size, self.panels, self.width), product, "product")
        return te.create_prim_func([weights, x, out])

    def _padded(self, source: te.Tensor) -> te.Tensor:
        zoom = 2 if self.upsampled else 1
        read = [
            (self.out_size[i] - 1) * self.stride[i] + (self.window[i] - 1) * self.dilation[i] + 1
            for i in (0, 1)
        ]
        if not any(self.padding) and all(read[i] <= self.in_size[i] for i in (0, 1)):
            return source

        def pad(batch: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
            y, x = y - self.padding[0], x - self.padding[1]
            height, width = (zoom * size for size in self.in_size)
            inside = tirx.all(y >= 0, y < height, x >= 0, x < width)
            return tirx.if_then_else(inside, source[batch, y // zoom, x // zoom, channel], 0.0)

        return te.compute((self.batch, *read, self.channels), pad, "padded")


@dataclass(frozen=True)
class Generated:
    anchor: Anchor
    trace: str  # JSON

    def emit(self, worker: Worker) -> None:
        raise TypeError("a generated kernel has its own parallel loops; see `with_our_arguments`")


def with_our_arguments(scheduled: tirx.PrimFunc, symbol: str) -> tirx.PrimFunc:
    """Give it the templates' signature, `symbol(weights, x, out, scratch, numbers, workers)`."""

    def flat(name: str, dtype: str = "float32") -> tirx.Var:
        return tirx.decl_buffer((tirx.Var(f"{name}_extent", "int64"),), dtype, name)

    tensors = [flat(name) for name in ("weights", "x", "out")]
    views = [
        tirx.DeclBuffer(shaped, data=tensor.data)
        for shaped, tensor in zip(scheduled.params, tensors, strict=True)
    ]
    workers = tirx.Var("workers", "int64")
    return tirx.PrimFunc(
        [*tensors, flat("scratch"), flat("numbers", "int64"), workers],
        tirx.SeqStmt([*views, scheduled.body]),
        attrs=scheduled.attrs,
    ).with_attr("global_symbol", symbol)


def generated(anchor: Anchor, trace: str, layer: Layer) -> Launch:
    return Launch(Generated(anchor, trace), ("weights", "x"), layer.shape, {}, flops=layer.flops)
