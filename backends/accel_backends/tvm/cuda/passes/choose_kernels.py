"""Give each fused operator its kernel and schedule, and each product its rival in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import tvm

from ...graph.ir import Emitter, Function, Node, rewrite
from ...graph.passes.patterns import VIEWS, as_rows, to_rows
from ...tir.formula import Formula
from ..kernels.attention import Head
from ..kernels.gemm import Product
from ..kernels.launch import Launch
from ..kernels.pointwise import pointwise
from ..kernels.statistics import group_statistics, row_statistics
from ..kernels.tensor_cores import OPERAND_DTYPE
from ..sites import AttentionSite, ProductSite, Shapes, Site
from ..state import CudaState

_IDENTITY = Formula("x", (("operand", 0, True, True),))


def _shapes(node: Node, args: Sequence[Node]) -> Shapes:
    return tuple(as_rows(each.shape) for each in (*args, node))


def _after_library(site: ProductSite) -> Launch:
    """The epilogue alone, which reads the parts of a product after its other operands."""
    product, count = site.product, len(site.epilogue.operands)
    steps = tuple(
        ("operand", count + step[1], True, True) if step[0] == "product" else step
        for step in site.epilogue.steps
    )
    formula = Formula(site.epilogue.name, steps)
    dtypes = [*site.dtypes[:-1], *[OPERAND_DTYPE[product.arithmetic]] * product.parts]
    return pointwise(formula, site.shapes[-1], [*dtypes, site.dtypes[-1]])


@dataclass
class _Chooser:
    emit: Emitter
    state: CudaState

    def launch(self, launch: Launch, args: Sequence[Node], **more: Any) -> Node:
        rows, attrs = [to_rows(self.emit, arg) for arg in args], self.state.register(launch) | more
        return self.emit.packed("kernel", rows, attrs, launch.shape, launch.dtypes["out"])

    def scheduled(self, site: Site, args: Sequence[Node], rival: dict[str, Any] | None) -> Node:
        self.state.sites.append(site)
        return self.launch(site.launch(self.state.choose(site)), args, rival=rival)

    def converted(self, x: Node, dtype: str) -> Node:
        if x.fixed or x.dtype == dtype:
            return self.emit.cast(x, dtype)
        return self.launch(pointwise(_IDENTITY, as_rows(x.shape), [x.dtype, dtype]), [x])

    def layer(self, node: Node, weight: Node, x: Node, *operands: Node) -> Node:
        named = {f.name: node.attrs[f.name] for f in fields(Product) if f.name in node.attrs}
        named = {name: tuple(v) if isinstance(v, list) else v for name, v in named.items()}
        product = Product(batch=node.shape[0], channels=x.shape[2], columns=node.shape[2], **named)
        dtype = OPERAND_DTYPE[product.arithmetic]
        shape = product.parts, product.columns, product.taps * product.channels
        args = [self.converted(y, dtype) for y in (self.emit.reshape(weight, shape), x)]
        args += operands
        dtypes = (*(operand.dtype for operand in operands), node.attrs["stored"])
        epilogue = Formula.from_json("epilogue", node.attrs["epilogue"])
        site, rival = ProductSite(_shapes(node, args), dtypes, product, epilogue), None
        if node.attrs["lendable"]:
            geometry = asdict(product) | {"windowed": product.windowed}
            rival = {"op": "layer", "then": self.state.register(_after_library(site)), **geometry}
        return self.scheduled(site, args, rival)

    def attention(self, node: Node, q: Node, k: Node, v: Node, *mask: Node) -> Node:
        (batch, queries, heads, key_size), scale = q.shape, node.attrs["scale"]
        head = Head(node.attrs["arithmetic"], key_size, v.shape[3])
        flat = (self.emit.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]))) for x in (q, k, v))
        args = [*(self.converted(x, OPERAND_DTYPE[head.arithmetic]) for x in flat), *mask]
        site = AttentionSite(
            (*(as_rows(arg.shape) for arg in args), (batch, queries, heads * head.value_size)),
            (*(x.dtype for x in mask), node.attrs["stored"]),
            head,
            (batch, heads, queries, k.shape[1]),
            scale,
            (mask[0].shape[1], mask[0].shape[2]) if mask else None,
        )
        lendable = node.attrs["lendable"] and not mask
        rival = {"op": "attention", "heads": heads, "scale": scale} if lendable else None
        return self.scheduled(site, args, rival)

    def pointwise(self, node: Node, *operands: Node) -> Node:
        formula = Formula.from_json("x", node.attrs["formula"])
        dtypes = [*(operand.dtype for operand in operands), node.attrs["stored"]]
        zeros = node.attrs.get("zeros", 0)
        return self.launch(pointwise(formula, as_rows(node.shape), dtypes, zeros), operands)

    def row_statistics(self, node: Node, x: Node) -> Node:
        return self.launch(row_statistics(as_rows(x.shape), x.dtype, **node.attrs), [x])

    def group_statistics(self, node: Node, x: Node, *affine: Node) -> Node:
        dtypes = [arg.dtype for arg in (x, *affine)]
        moments, join = group_statistics(as_rows(x.shape), dtypes, **node.attrs)
        return self.launch(join, [self.launch(moments, [x]), *affine])


_CHOICES: dict[str, Callable[..., Node]] = {
    "layer": _Chooser.layer,
    "attention": _Chooser.attention,
    "pointwise": _Chooser.pointwise,
    "row_statistics": _Chooser.row_statistics,
    "group_statistics": _Chooser.group_statistics,
}


def run(module: tvm.IRModule, state: CudaState) -> tvm.IRModule:
    def rule(emit: Emitter, node: Node) -> Node | None:
        args = [emit[arg] for arg in node.args]
        if node.op in _CHOICES:
            return emit.reshape(_CHOICES[node.op](_Chooser(emit, state), node, *args), node.shape)
        if node.fixed or node.op in VIEWS:
            return None
        if node.op == "astype":
            # Kernels widen fp16 as they load it.
            widens = (args[0].dtype, node.dtype) == ("float16", "float32")
            return args[0] if widens else emit.cast(args[0], node.dtype)
        if node.op == "concat" and len({arg.dtype for arg in args}) == 1:
            return None
        widened = [emit.cast(new, old.dtype) for new, old in zip(args, node.args, strict=True)]
        return emit.like(node, widened)

    return rewrite(Function(module), rule)
