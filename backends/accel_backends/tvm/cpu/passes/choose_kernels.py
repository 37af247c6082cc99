"""Give each fused operator its kernel, tuned if it has a record, and its packed weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...graph.chooser import Chooser
from ...graph.ir import Node
from ...graph.passes.patterns import as_rows, suits_winograd, to_rows, turn
from ...records import GENERATED, canonical
from ...tir.geometry import AttentionShape, Geometry
from ..bound import FORMS, LOSSY, TALLY_SIZE, arithmetic_of, margin
from ..kernels.attention import Attention, attention
from ..kernels.batched_product import batched_product
from ..kernels.cache_append import CacheAppend, cache_append
from ..kernels.decode_attention import DecodeAttention, decode_attention
from ..kernels.depthwise import depthwise
from ..kernels.experts import experts
from ..kernels.formula import Formula
from ..kernels.frames import Frames
from ..kernels.gemm import gemm
from ..kernels.generated import Anchor, generated
from ..kernels.launch import TALLY, Launch
from ..kernels.layer import Layer
from ..kernels.narrow_matvec import narrowed
from ..kernels.pack_weights import pack_weights
from ..kernels.pointwise import pointwise
from ..kernels.prefill_attention import PrefillAttention, prefill_attention
from ..kernels.statistics import group_statistics, row_statistics
from ..schemes import SCHEMES
from ..sites import AttentionSite, LayerSite
from ..state import CpuState
from .mixed_precision import saving

# Work this small is done sooner than other threads can be woken.
MAX_SERIAL_VALUES, MAX_SERIAL_FLOPS = 2**15, 2**21


def _is_parallel(launch: Launch, args: Sequence[Node]) -> bool:
    values = max(math.prod(shape) for shape in (launch.shape, *(arg.shape for arg in args)))
    return values > MAX_SERIAL_VALUES or launch.flops > MAX_SERIAL_FLOPS


class _Chooser(Chooser[CpuState]):
    operators = (*Chooser.operators, "attend", "cross_attend", "batched_product", "depthwise")

    def launch(self, launch: Any, args: Sequence[Node], tuned: bool = False, **attrs: Any) -> Node:
        attrs.setdefault("parallel", _is_parallel(launch, args))
        if TALLY in launch.inputs:
            attrs["moves"] = self.node.attrs.get("moves", {})
            if self.node.attrs.get("form") in LOSSY:
                attrs["saving"] = saving(self.node, launch.flops)
        if tuned:
            attrs["schedule"] = f"tuned: {launch.attrs['schedule']}"
        return super().launch(launch, args, **attrs)

    def layer(self, weight: Node, *operands: Node) -> Node:
        isa, node, attrs = self.state.isa, self.node, self.node.attrs
        layer = Layer.of(
            attrs | dict(batch=node.shape[0], channels=weight.shape[1], columns=node.shape[2]),
            arithmetic=arithmetic_of(attrs["form"]),
            margin=margin(self.state.precision, attrs["form"]),
            frames=Frames(**attrs.get("frames", {})),
            **{name: Formula.from_json(name, attrs[name]) for name in ("prologue", "epilogue")},
        )
        if "experts" in attrs:
            return self.experts(layer, weight, operands)
        if attrs["form"] == "bf16":
            return self.onednn(layer, weight, operands)
        direct = attrs["form"] == FORMS[-1] and suits_winograd(node)
        site = LayerSite(isa, layer, node, direct)
        # The task's records may be for Winograd's method.
        choice = None if direct else self.state.choose(site)
        if choice and choice["kernel"] == GENERATED:
            return self.generated(layer, canonical(choice["trace"]), weight, operands)
        launch, scheme = site.template(choice)
        launch = narrowed(launch) if self.state.is_quantised else launch
        packed = self.packed(weight, layer, scheme)
        executed = SCHEMES[scheme].executed_flops(layer.flops) if scheme else 0
        return self.launch(launch, [packed, *operands], tuned=bool(choice), executed_flops=executed)

    def packed(self, weight: Node, layer: Layer, scheme: str | None) -> Node:
        isa = self.state.isa
        packing = pack_weights(isa, layer, scheme)
        form = self.state.register(packing) | {"parallel": _is_parallel(packing, [weight])}
        form |= {"scheme": scheme, "parts": layer.parts, "shape": packing.shape}
        form |= dict(columns=layer.columns, length=layer.channels * layer.taps, panel=isa.panel)
        form |= dict(words=packing.sizes["words"])
        return self.emit.packed("pack", [weight], form, packing.shape)

    def experts(self, layer: Layer, weight: Node, operands: Sequence[Node]) -> Node:
        isa, emit, count = self.state.isa, self.emit, self.node.attrs["experts"]
        if spare := -layer.columns % isa.panel:
            matrices = emit.reshape(weight, (count, layer.columns, layer.channels))
            padded = emit("nn.pad", matrices, pad_width=[0, 0, 0, spare, 0, 0])
            weight = emit.reshape(padded, (-1, *weight.shape[1:]))
        packed = self.packed(weight, replace(layer, columns=weight.shape[0]), None)
        launch = experts(gemm(isa, layer), operands[-1].shape[2], packed.shape[0] // count)
        return self.launch(launch, [packed, *operands])

    def batched_product(self, *sides: Node) -> Node:
        *batch, rows, columns = self.node.shape
        last = len(batch) + 1
        turned = [x.op == "permute_dims" and x.attrs["axes"][-2] == last for x in sides]
        shape, terms = (math.prod(batch), rows, columns), sides[0].shape[-1]
        stored = (turn(self.emit, x) if each else x for x, each in zip(sides, turned, strict=True))
        matrices = [self.emit.reshape(x, (shape[0], *x.shape[-2:])) for x in stored]
        return self.launch(batched_product(self.state.isa, shape, terms, turned), matrices)

    def depthwise(self, x: Node, *weights: Node) -> Node:
        attrs = self.node.attrs
        geometry = Geometry.of(attrs | dict(batch=x.shape[0], channels=1, columns=x.shape[-1]))
        return self.launch(depthwise(self.state.isa, geometry, attrs["transposed"]), [x, *weights])

    def generated(self, layer: Layer, trace: str, weight: Node, operands: Sequence[Node]) -> Node:
        isa = self.state.isa
        anchor, count = Anchor.of_layer(isa, layer), len(layer.prologue.operands)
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
        return self._finish(layer, product, operands[count:])

    def onednn(self, layer: Layer, weight: Node, operands: Sequence[Node]) -> Node:
        count, x = len(layer.prologue.operands), operands[0]
        rows = layer.batch, math.prod(layer.in_size), layer.channels
        if len(layer.prologue.steps) > 1 or as_rows(x.shape) != rows:
            x = self.launch(pointwise(self.state.isa, layer.prologue, rows), operands[:count])
        form = {"form": [layer.padding, layer.stride, layer.dilation] if layer.windowed else None}
        packed = self.emit.packed("onednn_pack", [weight], form, weight.shape)
        picture = self.emit.reshape(x, (layer.batch, *layer.in_size, layer.channels))
        shape = layer.batch, *layer.out_size, layer.columns * layer.parts
        product = self._in_bf16("onednn_layer", [packed, picture], form, shape, layer.flops)
        product = to_rows(self.emit, product)
        result = self._finish(layer, product, operands[count:])
        gain = self.emit.packed("onednn_gain", [weight], {}, ())
        measured = [gain, self.emit.reshape(x, rows), product, result]
        self._watch("watch_layer", measured, {}, layer.flops)
        return result

    def _in_bf16(
        self, op: str, args: Sequence[Node], attrs: dict[str, Any], shape: Any, flops: int
    ) -> Node:
        return self.emit.packed(op, args, attrs | {"flops": flops, "arithmetic": "bf16"}, shape)

    def _watch(self, op: str, args: Sequence[Node], attrs: dict[str, Any], flops: int) -> None:
        """oneDNN keeps no tally, so another step measures its noise."""
        attrs = attrs | {"moves": self.node.attrs["moves"], "saving": saving(self.node, flops)}
        self.emit.kept.append(self.emit.packed(op, args, attrs, (TALLY_SIZE,), "float64"))

    def _finish(self, layer: Layer, product: Node, operands: Sequence[Node]) -> Node:
        """The epilogue of a product that no template computed."""
        if len(layer.epilogue.steps) == 1:
            return product
        epilogue, width = layer.epilogue.reading_products(), layer.columns
        named = dict(zip(layer.epilogue.operands, operands, strict=True))
        for part in range(layer.parts):
            columns = self.emit.slice(product, -1, part * width, (part + 1) * width)
            named[f"{epilogue.name}_product{part}"] = columns
        launch = pointwise(self.state.isa, epilogue, layer.shape)
        return self.launch(launch, [named[name] for name in epilogue.operands])

    def attention(self, q: Node, k: Node, v: Node, *mask: Node) -> Node:
        isa, attrs, (batch, queries, heads, key_size) = self.state.isa, self.node.attrs, q.shape
        arithmetic = arithmetic_of(attrs["form"])
        kernel = Attention(arithmetic, key_size, v.shape[3], attrs["scale"], bool(mask))
        mask_rows = (mask[0].shape[1], mask[0].shape[2]) if mask else (1, 1)
        shape = AttentionShape(batch, heads, queries, k.shape[1])
        site = AttentionSite(isa, kernel, shape, self.node)
        if attrs["form"] == "bf16":
            scale, out = {"scale": attrs["scale"]}, (batch, queries, heads, v.shape[3])
            self._watch("watch_attention", [q, k], scale, site.flops)
            return self._in_bf16("onednn_attention", [q, k, v], scale, out, site.flops)
        kernel, query_block = site.template(choice := self.state.choose(site))
        pack, attend = attention(
            isa, kernel, shape, mask_rows, query_block, margin(self.state.precision, attrs["form"])
        )
        q, k, v = map(self.join_heads, (q, k, v))
        return self.launch(attend, [self.launch(pack, [k, v]), q, *mask], tuned=bool(choice))

    def attend(self, q: Node, k: Node, v: Node, *bias: Node) -> Node:
        isa, attrs, angles = self.state.isa, self.node.attrs, list(q.args[1:])
        rotary = q.op == k.op == "rotary" and angles == list(k.args[1:])
        q, k = (q.args[0], k.args[0]) if rotary else (q, k)
        (tokens, heads, key_size), (_, key_heads, value_size) = q.shape, v.shape
        counts = tokens, heads, key_heads
        cache = [attrs["layer"], key_heads, key_size, value_size]
        append = cache_append(CacheAppend(key_size, value_size, rotary), *counts)
        q = self.launch(append, [q, k, v, *(angles if rotary else ())], cache=cache)
        if attrs["decoding"]:
            return self._decode([q, *bias], cache, attrs["window"])
        sizes = key_size, value_size
        kernel = PrefillAttention("fp32", *sizes, attrs["scale"], masked=True, cap=attrs["cap"])
        launch = prefill_attention(isa, kernel, *counts, attrs["window"])
        return self.launch(launch, [q], cache=cache, parallel=True)

    def cross_attend(self, q: Node) -> Node:
        attrs, (tokens, heads, key_size) = self.node.attrs, q.shape
        cache = [attrs["layer"], attrs["key_heads"], key_size, attrs["value_size"]]
        rows = self.emit.reshape(q, (1, tokens, heads * key_size))
        return self._decode([rows], cache, 0, encoded=True)

    def _decode(self, args: Sequence[Node], cache: list[int], window: int, **marks: bool) -> Node:
        (_, key_heads, *sizes), (tokens, heads, _), attrs = cache, self.node.shape, self.node.attrs
        settings = attrs["scale"], heads // key_heads, attrs["cap"], len(args) > 1
        kernel = DecodeAttention(sizes[0], sizes[1], *settings)
        parts, join = decode_attention(self.state.isa, kernel, tokens, key_heads, window)
        return self.launch(join, [self.launch(parts, args, cache=cache, parallel=True, **marks)])

    def pointwise(self, *operands: Node) -> Node:
        formula = Formula.from_json("x", self.node.attrs["formula"])
        return self.launch(pointwise(self.state.isa, formula, as_rows(self.node.shape)), operands)

    def row_statistics(self, x: Node) -> Node:
        return self.launch(row_statistics(self.state.isa, as_rows(x.shape), **self._options), [x])

    def group_statistics(self, x: Node, *affine: Node) -> Node:
        moments, join = group_statistics(self.state.isa, as_rows(x.shape), **self._options)
        return self.launch(join, [self.launch(moments, [x]), *affine])

    @property
    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in self.node.attrs.items() if name != "moves"}


run = _Chooser.run
