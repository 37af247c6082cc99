"""Each product's default kernel, and the other kernels and parameters that can serve it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm

from ..graph.ir import Node
from ..records import Choice, Task, canonical
from ..runtime.layout import round_up
from ..sites import Site
from ..tir.geometry import PAIRS, AttentionShape
from .isa import InstructionSet
from .kernels.attention import KEY_BLOCK, QUERY_BLOCK, Attention
from .kernels.blocks import SLICE_WORDS
from .kernels.gemm import gemm
from .kernels.generated import Anchor
from .kernels.launch import Launch
from .kernels.layer import Layer
from .kernels.matvec import matvec, suits_matvec
from .kernels.winograd import winograd
from .kernels.winograd_tiles import usable_schemes

# Between two kernels, each of which has its own error. Eager bf16 is near 3e-3 from fp32.
TOLERANCE = {"int8": 4e-2, "int16": 2e-3, "fp32": 2e-5}
TOLERANCE_CHANNELS = 256
BLOCKS = {"gemm": (12, 24, 48, 96, 192, 384), "winograd": (6, 12, 24, 48, 96, 192)}
STRIPS = {"gemm": (16, 32, 64, 128, 256, 512), "winograd": (32, 64, 128)}
# Other slices for the paired loop, in words. Each is whole steps and whole vectors.
SLICE_UNIT, SLICES = 48, (48, 144, 192)
KEY_BLOCKS, QUERY_BLOCKS = (24, 48, 96, 192, 384), (16, 32, 64, 128, 256)
MAX_PARAMETER = 1024


def _has_multiples(choice: Choice, units: Mapping[str, int], others: set[str]) -> bool:
    return choice.keys() == {"kernel", *units, *others} and all(
        type(choice[name]) is int and 0 < choice[name] <= MAX_PARAMETER and choice[name] % unit == 0
        for name, unit in units.items()
    )


def _up_to(sizes: Sequence[int], unit: int, extent: int, default: int = 0) -> list[int]:
    """The multiples of `unit`, of which those that cover the whole extent count as one."""
    usable = [size for size in sizes if size % unit == 0]
    whole = [default] if default >= extent else [size for size in usable if size >= extent]
    return [size for size in usable if size < extent] + whole[:1]


@dataclass(frozen=True)
class LayerSite(Site):
    isa: InstructionSet
    layer: Layer
    node: Node = field(compare=False)
    direct: bool = False  # Whether Winograd's method is ruled out.

    @property
    def task(self) -> Task:
        layer = self.layer
        shape: dict[str, Any] = dict(
            arithmetic=layer.arithmetic, channels=layer.channels, columns=layer.columns
        )
        if not layer.windowed:
            return Task.of(
                "dense", shape | dict(rows=layer.batch * layer.pixels, parts=layer.parts)
            )
        names = "batch", *PAIRS, "upsampled"
        shape |= {name: getattr(layer, name) for name in names}
        if not layer.framed:
            return Task.of("conv2d", shape)
        return Task.of("conv3d", shape | {"frames": list(layer.frames)})

    @property
    def label(self) -> str:
        layer = self.layer
        widths = f"{layer.frame_channels}>{layer.columns * layer.parts}"
        if not layer.windowed:
            return f"dense {widths}, {layer.batch * layer.pixels} rows"
        window, size = ("x".join(map(str, pair)) for pair in (layer.window, layer.in_size))
        if layer.framed:
            window, size = f"{layer.frames.window}x{window}", f"{layer.frames.in_size}x{size}"
        step = " up" if layer.upsampled else f"/{layer.stride[0]}" * (layer.stride != (1, 1))
        return f"conv {window}{step} {widths}, {layer.batch}x{size}"

    @property
    def flops(self) -> int:
        return self.layer.flops

    @property
    def tolerance(self) -> float:
        """A Winograd default's own rounding error grows as the root of the channels."""
        channels = self.layer.channels if self.schemes[0] else 0
        return TOLERANCE[self.layer.arithmetic] * math.sqrt(max(channels / TOLERANCE_CHANNELS, 1))

    @property
    def schemes(self) -> list[str | None]:
        return [None] if self.direct else usable_schemes(self.layer)

    def template(self, choice: Choice | None) -> tuple[Launch, str | None]:
        """The launch, and the scheme that its weights are packed for."""
        if choice is None and suits_matvec(self.isa, self.layer):
            return matvec(self.isa, self.layer), None
        if choice is None:
            return self._launch(self.schemes[0]), self.schemes[0]
        scheme = choice.get("scheme")
        sizes = {name: choice[name] for name in ("block", "strip", "slice") if name in choice}
        return self._launch(scheme, **sizes), scheme

    def _launch(self, scheme: str | None, **sizes: int) -> Launch:
        if scheme:
            return winograd(self.isa, self.layer, scheme, **sizes)
        return gemm(self.isa, self.layer, upsampled=self.layer.upsampled, **sizes)

    def _choice(self, scheme: str | None, **sizes: int) -> Choice:
        """With the sizes that the kernel ends up with, so that equal kernels are equal choices."""
        used = self._launch(scheme, **sizes).sizes
        kernel = {"kernel": "winograd", "scheme": scheme} if scheme else {"kernel": "gemm"}
        return kernel | {"block": used["block"], "strip": used["strip"]}

    def space(self) -> list[Choice]:
        choices = [self._choice(scheme) for scheme in self.schemes]
        columns = round_up(self.layer.columns, self.isa.panel)
        for first in list(choices):
            kernel = first["kernel"]
            strips = _up_to(STRIPS[kernel], self.isa.panel, columns, first["strip"])
            choices += [
                self._choice(first.get("scheme"), block=block, strip=strip)
                for block, strip in itertools.product(BLOCKS[kernel], strips)
            ]
        if None in self.schemes and self._launch(None).sizes.get("slice") == SLICE_WORDS:
            strip = self._choice(None)["strip"]
            plain = [x for x in choices if x["kernel"] == "gemm" and x["strip"] == strip]
            choices += [{**choice, "slice": words} for choice in plain for words in SLICES]
        return list({canonical(choice): choice for choice in choices}.values())[1:]

    def accepts(self, choice: Choice) -> bool:
        units = {"block": 1, "strip": self.isa.panel}
        if choice["kernel"] == "gemm":
            units |= {"slice": SLICE_UNIT} if "slice" in choice else {}
            return None in self.schemes and _has_multiples(choice, units, set())
        return (
            choice["kernel"] == "winograd"
            and _has_multiples(choice, units, {"scheme"})
            and choice["scheme"] in filter(None, self.schemes)
        )

    def anchor(self) -> tvm.tirx.PrimFunc | None:
        if self.layer.parts > 1 or self.layer.framed:
            return None
        return Anchor.of_layer(self.isa, self.layer).function()


@dataclass(frozen=True)
class AttentionSite(Site):
    """It has no anchor, since a generated schedule would write every score to memory."""

    isa: InstructionSet
    kernel: Attention
    shape: AttentionShape
    node: Node = field(compare=False)

    @property
    def task(self) -> Task:
        shape, names = self.shape._asdict(), ("arithmetic", "key_size", "value_size", "masked")
        return Task.of("attention", shape | {name: getattr(self.kernel, name) for name in names})

    @property
    def label(self) -> str:
        batch, heads, queries, keys = self.shape
        return f"attention {batch}x{heads} heads of {self.kernel.key_size}, {queries}x{keys}"

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * (self.kernel.key_size + self.kernel.value_size)

    @property
    def tolerance(self) -> float:
        return TOLERANCE[self.kernel.arithmetic]

    def template(self, choice: Choice | None) -> tuple[Attention, int]:
        """The kernel, and its block of queries."""
        if choice is None:
            return self.kernel, QUERY_BLOCK
        return replace(self.kernel, key_block=choice["key_block"]), choice["query_block"]

    def space(self) -> list[Choice]:
        key_blocks = _up_to(KEY_BLOCKS, self.isa.tile_rows, self.shape.keys)
        query_blocks = _up_to(QUERY_BLOCKS, self.isa.panel, self.shape.queries, QUERY_BLOCK)
        return [
            {"kernel": "attention", "key_block": key_block, "query_block": query_block}
            for key_block, query_block in itertools.product(key_blocks[::-1], query_blocks[::-1])
            if (key_block, query_block) != (KEY_BLOCK, QUERY_BLOCK)
        ]

    def accepts(self, choice: Choice) -> bool:
        units = {"key_block": self.isa.tile_rows, "query_block": self.isa.panel}
        return choice["kernel"] == "attention" and _has_multiples(choice, units, set())
