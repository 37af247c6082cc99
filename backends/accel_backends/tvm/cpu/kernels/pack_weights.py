"""Packs a layer's weights as `formats` describes, once for each set of values.

The weights come as (part, column, channel * tap). A panel of columns is transposed to
[tap][channel][column], put through Winograd's filter transform G g Gᵀ if it has one, and packed.
"""

from dataclasses import dataclass

from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, let, loop, when
from ..formats import Arithmetic, panel_rows
from ..isa import InstructionSet
from ..schemes import SCHEMES
from .arithmetics import product_in
from .blocks import row_words
from .launch import Launch
from .layer import Layer
from .paired_product import PairedProduct
from .thread import Pointer, Worker, divide, least

# Channels that are transposed together, so that they stay in the first-level cache.
CHANNEL_BLOCK = 16


@dataclass(frozen=True)
class PackWeights:
    arithmetic: Arithmetic
    scheme: str | None

    def emit(self, worker: Worker) -> None:
        n, out = worker.sizes, worker.tensors["out"]
        with loop(*worker.share(n.panels * n.parts)) as task:
            panel, part = divide(task, n.parts)
            self._transpose(worker, part, let(panel * worker.isa.panel))
            if self.scheme:
                self._transform(worker, self.scheme, panel)
            else:
                self._pack(worker, worker.scratch["taps"], out.row(panel, part))

    def _transpose(self, worker: Worker, part: Expr, first: Expr) -> None:
        n, width, taps = worker.sizes, worker.isa.panel, worker.scratch["taps"]
        count = let(least(width, n.columns - first))
        padding = tirx.any(count < width, n.taps * n.channels < n.values)
        with when(padding), loop(0, n.values * width, worker.isa.lanes) as at:
            (taps + at).store(worker.splat(0.0))
        with loop(0, n.channels, CHANNEL_BLOCK) as start, loop(count) as column:
            source = worker.tensors["weights"].row(part, first + column)
            stop = let(least(start + CHANNEL_BLOCK, n.channels))
            with loop(n.taps) as tap, loop(start, stop) as channel:
                value = (source + channel * n.taps + tap).scalar()
                (taps + (tap * n.padded + channel) * width + column).store(value)

    def _transform(self, worker: Worker, scheme: str, panel: Expr) -> None:
        filters, scratch = SCHEMES[scheme].filter_transform, worker.scratch
        tap_size = let(worker.sizes.padded * worker.isa.panel)
        for i, weight in enumerate(filters.flat):
            (scratch["filters"] + i).store(tirx.const(float(weight), "float32"))

        def mix(point: Expr, source: Pointer, size: Expr, target: Pointer) -> None:
            """Combine three runs of `size` values by one row of G."""
            weights = [let((scratch["filters"] + point * 3 + i).splat()) for i in range(3)]
            with loop(0, size, worker.isa.lanes) as at:
                terms = [(source + i * size + at).load() * w for i, w in enumerate(weights)]
                (target + at).store(sum(terms[1:], terms[0]))

        with loop(len(filters)) as y:
            mix(y, scratch["taps"], 3 * tap_size, scratch["row"])
            with loop(len(filters)) as x:
                mix(x, scratch["row"], tap_size, scratch["point"])
                target = worker.tensors["out"].row(panel, y * len(filters) + x)
                self._pack(worker, scratch["point"], target)

    def _pack(self, worker: Worker, source: Pointer, target: Pointer) -> None:
        words, width = worker.sizes.words, worker.isa.panel
        with loop(0, width, worker.isa.lanes) as lane:
            columns = target + lane
            product_in(worker, self.arithmetic, measured=bool(self.scheme)).pack_panel(
                lambda row: (source + row * width + lane).load(), words, columns
            )
            if self.arithmetic == "int16":
                paired = PairedProduct(worker, self.arithmetic)
                paired.note_columns(columns, words, width, columns + words * width)


def pack_weights(isa: InstructionSet, layer: Layer, scheme: str | None) -> Launch:
    # Each of Winograd's products takes one tap, so there each is padded to whole vectors.
    padded = round_up(layer.channels, isa.lanes) if scheme else layer.channels
    values, panels = round_up(layer.taps * padded, isa.lanes), ceil_div(layer.columns, isa.panel)
    words = row_words(isa, layer.arithmetic, padded * (1 if scheme else layer.taps))
    sizes = dict(
        panels=panels,
        parts=layer.parts,
        columns=layer.columns,
        channels=layer.channels,
        padded=padded,
        taps=layer.taps,
        values=values,
        words=words,
    )
    tap_size = padded * isa.panel
    scratch = dict(taps=values * isa.panel)
    if scheme:
        scratch |= dict(row=3 * tap_size, point=tap_size, filters=3 * SCHEMES[scheme].points)
    products = SCHEMES[scheme].points ** 2 if scheme else layer.parts
    shape = panels, products, panel_rows(layer.arithmetic, words) * isa.panel
    return Launch(PackWeights(layer.arithmetic, scheme), ("weights",), shape, sizes, scratch)
