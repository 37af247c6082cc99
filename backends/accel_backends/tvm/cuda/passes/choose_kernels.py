"""Give each fused operator its kernel, and say where PyTorch's may be timed against it."""

from collections.abc import Sequence
from dataclasses import asdict

from ...graph.chooser import Chooser
from ...graph.ir import Node
from ...graph.passes.patterns import VIEWS, as_rows, to_rows
from ...tir.formula import Formula
from ...tir.geometry import AttentionShape
from ..kernels.attention import Head
from ..kernels.gemm import Product
from ..kernels.launch import Launch
from ..kernels.norms import group_norm, row_norm
from ..kernels.pointwise import pointwise
from ..kernels.statistics import group_statistics, row_statistics
from ..kernels.tensor_cores import HALVES, OPERAND_DTYPE
from ..sites import AttentionSite, CudaSite, ProductSite, Shapes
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


class _Chooser(Chooser[CudaState]):
    def scheduled(self, site: CudaSite, args: Sequence[Node], library: object) -> Node:
        if self.state.gpu.has_products:
            return self.launch(site.launch(self.state.choose(site)), args, library=library)
        launch, rows = site.launch(), [to_rows(self.emit, arg) for arg in args]
        attrs = {"flops": launch.flops, "library": library}  # With no symbol, PyTorch must run it.
        return self.emit.packed("kernel", rows, attrs, launch.shape, launch.dtype)

    @property
    def may_use_library(self) -> bool:
        return self.node.attrs["try_library"] or not self.state.gpu.has_products

    def converted(self, x: Node, dtype: str) -> Node:
        if x.fixed or x.dtype == dtype:
            return self.emit.cast(x, dtype)
        return self.launch(pointwise(_IDENTITY, as_rows(x.shape), [x.dtype, dtype]), [x])

    def layer(self, weight: Node, x: Node, *operands: Node) -> Node:
        node = self.node
        sizes = dict(batch=node.shape[0], channels=x.shape[2], columns=node.shape[2])
        product = Product.of(node.attrs | sizes, arithmetic=node.attrs["arithmetic"])
        dtype = OPERAND_DTYPE[product.arithmetic]
        shape = product.parts, product.columns, product.taps * product.channels
        args = [self.converted(y, dtype) for y in (self.emit.reshape(weight, shape), x)]
        args += operands
        dtypes = (*(operand.dtype for operand in operands), node.attrs["stored"])
        epilogue = Formula.from_json("epilogue", node.attrs["epilogue"])
        count, library = self.state.gpu.multiprocessors, None
        site = ProductSite(_shapes(node, args), dtypes, count, product, epilogue)
        if self.may_use_library:
            geometry = asdict(product) | {"windowed": product.windowed}
            library = {"op": "layer", "then": self.state.register(_after_library(site)), **geometry}
        return self.scheduled(site, args, library)

    def attention(self, q: Node, k: Node, v: Node, *mask: Node) -> Node:
        (batch, queries, heads, key_size), attrs = q.shape, self.node.attrs
        head = Head(attrs["arithmetic"], key_size, v.shape[3])
        flat = map(self.join_heads, (q, k, v))
        args = [*(self.converted(x, OPERAND_DTYPE[head.arithmetic]) for x in flat), *mask]
        site = AttentionSite(
            (*(as_rows(arg.shape) for arg in args), (batch, queries, heads * head.value_size)),
            (*(x.dtype for x in mask), attrs["stored"]),
            self.state.gpu.multiprocessors,
            head,
            AttentionShape(batch, heads, queries, k.shape[1]),
            attrs["scale"],
            (mask[0].shape[1], mask[0].shape[2]) if mask else None,
        )
        library = {
            "op": "attention",
            "heads": heads,
            "scale": attrs["scale"],
            "rows": site.mask_rows,
        }
        return self.scheduled(site, args, library if self.may_use_library else None)

    def pointwise(self, *operands: Node) -> Node:
        node, formula = self.node, Formula.from_json("x", self.node.attrs["formula"])
        dtypes = [*(operand.dtype for operand in operands), node.attrs["stored"]]
        if norm := node.attrs.get("norm"):
            kernel = group_norm if "groups" in norm else row_norm
            return self.launch(kernel(formula, as_rows(node.shape), dtypes, **norm), operands)
        zeros = node.attrs.get("zeros", 0)
        return self.launch(pointwise(formula, as_rows(node.shape), dtypes, zeros), operands)

    def row_statistics(self, x: Node) -> Node:
        return self.launch(row_statistics(as_rows(x.shape), x.dtype, **self.node.attrs), [x])

    def group_statistics(self, x: Node, *affine: Node) -> Node:
        dtypes = [arg.dtype for arg in (x, *affine)]
        moments, join = group_statistics(as_rows(x.shape), dtypes, **self.node.attrs)
        return self.launch(join, [self.launch(moments, [x]), *affine])

    def other(self, args: Sequence[Node]) -> Node | None:
        emit, node = self.emit, self.node
        if node.fixed or node.op in VIEWS:
            return None
        if node.op == "astype":
            # Kernels widen 16-bit values as they load them.
            widens = args[0].dtype in HALVES.values() and node.dtype == "float32"
            return args[0] if widens else emit.cast(args[0], node.dtype)
        if node.op == "concat" and len({arg.dtype for arg in args}) == 1:
            return None
        if node.target == "aten.embedding.default" and args[0].op == "astype":
            return emit.like(node, [*args[0].args, *args[1:]])  # Only the rows in use are widened.
        widened = [emit.cast(new, old.dtype) for new, old in zip(args, node.args, strict=True)]
        return emit.like(node, widened)


run = _Chooser.run
