"""Give each fused operator its kernel, and each kernel its packed weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm

from ..formats import VALUES_PER_WORD
from ..ir import Emitter, Function, Node, rewrite
from ..kernels.attention import Attention, attention
from ..kernels.formula import Formula
from ..kernels.gemm import gemm
from ..kernels.launch import Launch
from ..kernels.layer import Layer
from ..kernels.pack_weights import pack_weights
from ..kernels.pointwise import pointwise
from ..kernels.statistics import group_statistics, row_statistics
from ..kernels.winograd import winograd
from ..schemes import SCHEMES
from .job import Job
from .patterns import as_rows, to_rows

MIB = 2**20
# Larger tiles multiply less but enlarge the weights, so each has a limit on one layer's bytes.
# The choice ignores the picture's size, so that all sizes share the packed weights.
WEIGHT_LIMITS = {
    "int16": {"f4": 96 * MIB, "f2": 128 * MIB},
    "fp32": {"f4": 40 * MIB, "f2": 64 * MIB},
}
# Below this the transforms cost more than they save.
MIN_WINOGRAD_CHANNELS = 16
# Work this small is done sooner than other threads can be woken.
MAX_SERIAL_VALUES, MAX_SERIAL_FLOPS = 2**15, 2**21


def _scheme(layer: Layer, upsampled: bool) -> str | None:
    if (layer.window, layer.stride, layer.dilation) != ((3, 3), (1, 1), (1, 1)):
        return None
    if layer.channels < MIN_WINOGRAD_CHANNELS and not upsampled:
        return None
    bytes_per_point = layer.channels * layer.columns * 4 // VALUES_PER_WORD[layer.arithmetic]
    for name, limit in WEIGHT_LIMITS[layer.arithmetic].items():
        name += "up" * upsampled
        if SCHEMES[name].points ** 2 * bytes_per_point <= limit:
            return name
    return "f2up" if upsampled else None


@dataclass
class _Chooser:
    emit: Emitter
    job: Job

    def register(self, launch: Launch, args: Sequence[Node]) -> dict[str, object]:
        """Have the kernel built, and return what the runtime needs to call it."""
        self.job.launches.setdefault(launch.symbol, launch)
        values = max(math.prod(shape) for shape in (launch.shape, *(arg.shape for arg in args)))
        return {
            "symbol": launch.symbol,
            "numbers": launch.numbers,
            "scratch": launch.scratch_bounds[-1],
            "flops": launch.flops,
            "parallel": values > MAX_SERIAL_VALUES or launch.flops > MAX_SERIAL_FLOPS,
        }

    def launch(self, launch: Launch, args: Sequence[Node]) -> Node:
        rows = [to_rows(self.emit, arg) for arg in args]
        return self.emit.packed("kernel", rows, self.register(launch, args), launch.shape)

    def layer(self, node: Node, weight: Node, *operands: Node) -> Node:
        isa, attrs = self.job.isa, dict(node.attrs)
        arithmetic, parts = attrs.pop("arithmetic"), attrs.pop("parts")
        upsampled = attrs.pop("upsampled", False)
        prologue, epilogue = (
            Formula.from_json(name, attrs.pop(name)) for name in ("prologue", "epilogue")
        )
        layer = Layer(
            arithmetic,
            prologue,
            epilogue,
            batch=node.shape[0],
            channels=weight.shape[1],
            columns=node.shape[2],
            parts=parts,
            **{name: tuple(pair) for name, pair in attrs.items()},
        )
        scheme = _scheme(layer, upsampled)
        launch = winograd(isa, layer, scheme) if scheme else gemm(isa, layer)
        packing = pack_weights(isa, layer, scheme)
        form = {"arithmetic": arithmetic, "scheme": scheme, "parts": parts, "shape": packing.shape}
        form |= self.register(packing, [weight])
        packed = self.emit.packed("pack", [weight], form, packing.shape)
        return self.launch(launch, [packed, *operands])

    def attention(self, node: Node, q: Node, k: Node, v: Node, mask: Node | None = None) -> Node:
        batch, queries, heads, key_size = q.shape
        kernel = Attention(
            node.attrs["arithmetic"], key_size, v.shape[3], node.attrs["scale"], mask is not None
        )
        mask_rows = (mask.shape[1], mask.shape[2]) if mask else (1, 1)
        shape = batch, heads, queries, k.shape[1]
        pack, attend = attention(self.job.isa, kernel, shape, mask_rows)
        q, k, v = (self.emit.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]))) for x in (q, k, v))
        return self.launch(attend, [self.launch(pack, [k, v]), q, *([mask] if mask else [])])

    def pointwise(self, node: Node, *operands: Node) -> Node:
        formula = Formula.from_json("x", node.attrs["formula"])
        return self.launch(pointwise(self.job.isa, formula, as_rows(node.shape)), operands)

    def row_statistics(self, node: Node, x: Node) -> Node:
        return self.launch(row_statistics(self.job.isa, as_rows(x.shape), **node.attrs), [x])

    def group_statistics(self, node: Node, x: Node, *affine: Node) -> Node:
        moments, join = group_statistics(self.job.isa, as_rows(x.shape), **node.attrs)
        return self.launch(join, [self.launch(moments, [x]), *affine])


_CHOICES: dict[str, Callable[..., Node]] = {
    "layer": _Chooser.layer,
    "attention": _Chooser.attention,
    "pointwise": _Chooser.pointwise,
    "row_statistics": _Chooser.row_statistics,
    "group_statistics": _Chooser.group_statistics,
}


def run(module: tvm.IRModule, job: Job) -> tvm.IRModule:
    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.op not in _CHOICES:
            return None
        result = _CHOICES[node.op](_Chooser(emit, job), node, *(emit[arg] for arg in node.args))
        return emit.reshape(result, node.shape)

    return rewrite(Function(module), rule)
