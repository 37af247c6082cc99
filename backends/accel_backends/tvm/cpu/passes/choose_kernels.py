"""Give each fused operator its kernel, tuned if it has a record, and its packed weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from ...graph.ir import Emitter, Function, Node, rewrite
from ...graph.passes.patterns import as_rows, suits_winograd, to_rows
from ...tir.formula import Formula
from ...tuning.interface import GENERATED, canonical
from ..bound import FORMS, arithmetic_of, margin
from ..kernels.attention import Attention, attention
from ..kernels.cache_append import CacheAppend, cache_append
from ..kernels.decode_attention import DecodeAttention, decode_attention
from ..kernels.generated import Anchor, generated
from ..kernels.launch import TALLY, Launch
from ..kernels.layer import GEOMETRY, Layer
from ..kernels.pack_weights import pack_weights
from ..kernels.pointwise import pointwise
from ..kernels.prefill_attention import PrefillAttention, prefill_attention
from ..kernels.statistics import group_statistics, row_statistics
from ..sites import AttentionSite, LayerSite
from ..state import CpuState

# Work this small is done sooner than other threads can be woken.
MAX_SERIAL_VALUES, MAX_SERIAL_FLOPS = 2**15, 2**21


@dataclass
class _Chooser:
    emit: Emitter
    state: CpuState
    moves: dict[str, str]  # What the operator's tally moves, if its kernel keeps one.

    def register(self, launch: Launch, args: Sequence[Node]) -> dict[str, object]:
        """Have the kernel built, and return what the runtime needs to call it."""
        self.state.launches.setdefault(launch.symbol, launch)
        values = max(math.prod(shape) for shape in (launch.shape, *(arg.shape for arg in args)))
        return {
            "symbol": launch.symbol,
            "numbers": launch.numbers,
            "scratch": launch.scratch_bounds[-1],
            "flops": launch.flops,
            "parallel": values > MAX_SERIAL_VALUES or launch.flops > MAX_SERIAL_FLOPS,
            "arithmetic": getattr(launch.kernel, "arithmetic", "fp32"),
            "schedule": launch.schedule,
        }

    def launch(
        self, launch: Launch, args: Sequence[Node], tuned: bool = False, **attrs: object
    ) -> Node:
        rows = [to_rows(self.emit, arg) for arg in args]
        attrs = self.register(launch, args) | attrs
        if TALLY in launch.inputs:
            attrs["moves"] = self.moves
        if tuned:
            attrs["schedule"] = f"tuned: {launch.schedule}"
        return self.emit.packed("kernel", rows, attrs, launch.shape)

    def layer(self, node: Node, weight: Node, *operands: Node) -> Node:
        isa, attrs = self.state.isa, node.attrs
        arithmetic, parts = arithmetic_of(attrs["form"]), attrs["parts"]
        prologue, epilogue = (Formula.from_json(x, attrs[x]) for x in ("prologue", "epilogue"))
        layer = Layer(
            arithmetic,
            prologue,
            epilogue,
            batch=node.shape[0],
            channels=weight.shape[1],
            columns=node.shape[2],
            parts=parts,
            margin=margin(self.state.precision),
            **{name: tuple(attrs[name]) for name in GEOMETRY if name in attrs},
        )
        direct = attrs["form"] == FORMS[-1] and suits_winograd(node)
        site = LayerSite(isa, layer, attrs.get("upsampled", False), node, direct)
        # The task's records may be for Winograd's method.
        choice = None if direct else self.state.choose(site)
        if choice and choice["kernel"] == GENERATED:
            return self.generated(site, canonical(choice["trace"]), weight, operands)
        launch, scheme = site.template(choice)
        packing = pack_weights(isa, layer, scheme)
        form = {"arithmetic": arithmetic, "scheme": scheme, "parts": parts, "shape": packing.shape}
        form |= self.register(packing, [weight])
        packed = self.emit.packed("pack", [weight], form, packing.shape)
        return self.launch(launch, [packed, *operands], tuned=bool(choice))

    def generated(
        self, site: LayerSite, trace: str, weight: Node, operands: Sequence[Node]
    ) -> Node:
        isa, layer = site.isa, site.layer
        anchor, count = Anchor.of(isa, layer, site.upsampled), len(layer.prologue.operands)
        # Even with no prologue this runs, since it also makes the input dense.
        rows = layer.batch, math.prod(layer.in_size), layer.channels
        x = self.launch(pointwise(isa, layer.prologue, rows), operands[:count])
        panels = self.emit.reshape(
            weight, (anchor.panels, anchor.width, layer.channels, layer.taps)
        )
        product = self.launch(
            generated(anchor, trace, layer),
            [self.emit.permute(panels, [0, 3, 2, 1]), x],
            tuned=True,
            generated=True,
        )
        epilogue = layer.epilogue.reading_product()
        return self.launch(pointwise(isa, epilogue, layer.shape), [product, *operands[count:]])

    def attention(self, node: Node, q: Node, k: Node, v: Node, mask: Node | None = None) -> Node:
        batch, queries, heads, key_size = q.shape
        arithmetic = arithmetic_of(node.attrs["form"])
        kernel = Attention(arithmetic, key_size, v.shape[3], node.attrs["scale"], mask is not None)
        mask_rows = (mask.shape[1], mask.shape[2]) if mask else (1, 1)
        shape = batch, heads, queries, k.shape[1]
        site = AttentionSite(self.state.isa, kernel, shape, node)
        kernel, query_block = site.template(choice := self.state.choose(site))
        pack, attend = attention(
            self.state.isa, kernel, shape, mask_rows, query_block, margin(self.state.precision)
        )
        q, k, v = (self.emit.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]))) for x in (q, k, v))
        return self.launch(
            attend, [self.launch(pack, [k, v]), q, *([mask] if mask else [])], tuned=bool(choice)
        )

    def attend(self, node: Node, q: Node, k: Node, v: Node) -> Node:
        isa, scale, angles = self.state.isa, node.attrs["scale"], list(q.args[1:])
        rotary = q.op == k.op == "rotary" and angles == list(k.args[1:])
        q, k = (q.args[0], k.args[0]) if rotary else (q, k)
        (tokens, heads, key_size), (_, key_heads, value_size) = q.shape, v.shape
        counts, cache = (
            (tokens, heads, key_heads),
            [node.attrs["layer"], key_heads, key_size, value_size],
        )
        append = cache_append(CacheAppend(key_size, value_size, rotary), *counts)
        q = self.launch(append, [q, k, v, *(angles if rotary else ())], cache=cache)
        if not node.attrs["decoding"]:
            kernel = PrefillAttention("fp32", key_size, value_size, scale, masked=True)
            return self.launch(
                prefill_attention(isa, kernel, *counts), [q], cache=cache, parallel=True
            )
        parts, join = decode_attention(
            isa, DecodeAttention(key_size, value_size, scale, heads // key_heads), tokens, key_heads
        )
        return self.launch(join, [self.launch(parts, [q], cache=cache, parallel=True)])

    def pointwise(self, node: Node, *operands: Node) -> Node:
        formula = Formula.from_json("x", node.attrs["formula"])
        return self.launch(pointwise(self.state.isa, formula, as_rows(node.shape)), operands)

    def row_statistics(self, node: Node, x: Node) -> Node:
        return self.launch(row_statistics(self.state.isa, as_rows(x.shape), **_settings(node)), [x])

    def group_statistics(self, node: Node, x: Node, *affine: Node) -> Node:
        moments, join = group_statistics(self.state.isa, as_rows(x.shape), **_settings(node))
        return self.launch(join, [self.launch(moments, [x]), *affine])


def _settings(statistics: Node) -> dict[str, Any]:
    return {name: value for name, value in statistics.attrs.items() if name != "moves"}


_CHOICES: dict[str, Callable[..., Node]] = {
    "layer": _Chooser.layer,
    "attention": _Chooser.attention,
    "attend": _Chooser.attend,
    "pointwise": _Chooser.pointwise,
    "row_statistics": _Chooser.row_statistics,
    "group_statistics": _Chooser.group_statistics,
}


def run(module: tvm.IRModule, state: CpuState) -> tvm.IRModule:
    def rule(emit: Emitter, node: Node) -> Node | None:
        if node.op not in _CHOICES:
            return None
        result = _CHOICES[node.op](
            _Chooser(emit, state, node.attrs.get("moves", {})),
            node,
            *(emit[arg] for arg in node.args),
        )
        return emit.reshape(result, node.shape)

    return rewrite(Function(module), rule)
