"""Packs a layer's weights as `formats` describes.

The weights come as (part, column, channel * tap), in one of the formats of `decoders`. A panel of
columns is decoded and transposed to [tap][channel][column], put through Winograd's filter transform
G g Gᵀ if it has one, and packed.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from tvm import tirx

from ...runtime.layout import ceil_div, round_up
from ...tir.builder import Expr, index, loop, when
from ...tir.native import address_of
from ..conventions import BLOCKS, PER_CALL
from ..formats import Arithmetic, panel_rows
from ..isa import InstructionSet
from ..schemes import SCHEMES
from .arithmetics import product_in
from .blocks import row_words
from .decoders import DECODERS, Block
from .launch import Launch
from .layer import Layer
from .paired_product import PairedProduct
from .rotation import RUN_VECTORS, rotate_columns
from .thread import Pointer, Register, Worker, divide, least, let, opaque, transposed

# So many values of each column are decoded at a time, which stay in the first-level cache.
RUN = 256


@dataclass(frozen=True)
class PackWeights:
    arithmetic: Arithmetic
    scheme: str | None
    source: str = "float32"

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
        lanes, length, run = worker.isa.lanes, let(n.channels * n.taps), worker.scratch["run"]
        tap_size, padding = let(n.padded * width), tirx.any(count < width, length < n.values)
        with when(padding), loop(0, n.values * width, lanes) as at:
            (taps + at).store(worker.splat(0.0))
        with loop(0, count, lanes) as lane:
            place, real = Register(index(0)), let(least(lanes, count - lane))
            with loop(0, length, RUN) as start:
                stop = let(least(start + RUN, length))
                with loop(real) as column:
                    row = opaque(n.first_row + part * n.columns + first + lane + column)
                    self._decode(worker, row, start, stop, (run + (column * RUN - start)).fixed())
                with loop(start, stop, lanes) as at:
                    square = [(run + (i * RUN + at - start)).load() for i in range(lanes)]
                    for i, vector in enumerate(transposed(square)):
                        # What lies past the last value goes to a spare row.
                        target = opaque(tirx.Select(at + i < length, place.value, n.values * width))
                        (taps + lane + target).store(worker.keep(worker.first_lanes(real), vector))
                        after = let(place.value + tap_size)
                        wraps = after >= n.taps * tap_size
                        place.value = tirx.Select(wraps, after - n.taps * tap_size + width, after)

    def _decode(self, worker: Worker, row: Expr, start: Expr, stop: Expr, target: Pointer) -> None:
        """The weights' row stride is in bytes, unless they are fp32."""
        size, weights, lanes = BLOCKS[self.source], worker.tensors["weights"], worker.isa.lanes
        stride = weights.row_stride * (4 if self.source == "float32" else 1)
        offset = row * stride + divide(start, size.values)[0] * size.bytes
        address = Register(address_of(weights.start.buffer) + offset)
        with loop(start, stop, size.values) as first:
            block = Block(worker, let(address.value), row, first)
            block.prefetch(2 * RUN // size.values * size.bytes, size.bytes)
            decode = DECODERS[self.source]
            vectors = [let(decode(block, at)) for at in range(0, size.values, lanes)]
            for i, vector in enumerate(vectors):
                (target + first + i * lanes).store(vector)
            address.value = block.address + size.bytes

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
            if self.arithmetic == "int8" and not self.scheme:
                rotate_columns(worker, source + lane, worker.sizes.values, worker.scratch["signs"])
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
    sizes = dict.fromkeys(PER_CALL, 0) | dict(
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
    scratch = dict(
        run=RUN * isa.lanes, taps=(values + 1) * isa.panel, signs=RUN_VECTORS[0] * isa.lanes
    )
    if scheme:
        scratch |= dict(row=3 * tap_size, point=tap_size, filters=3 * SCHEMES[scheme].points)
    products = SCHEMES[scheme].points ** 2 if scheme else layer.parts
    shape = panels, products, panel_rows(layer.arithmetic, words) * isa.panel
    return Launch(PackWeights(layer.arithmetic, scheme), ("weights",), shape, sizes, scratch)


def pack_any(
    isa: InstructionSet, arithmetic: Arithmetic, scheme: str | None, source: str
) -> Launch:
    """Only its code is of use, which no size changes."""
    layer: Any = SimpleNamespace(arithmetic=arithmetic, parts=1, columns=1, channels=1, taps=1)
    launch = pack_weights(isa, layer, scheme)
    return replace(launch, kernel=PackWeights(arithmetic, scheme, source))
