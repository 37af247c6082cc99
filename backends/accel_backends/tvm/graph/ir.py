"""Reading and rewriting a straight-line Relax function as plain Python nodes.

Relax's own operators keep their names, without "relax.". Anything else is a packed call whose
first argument holds its attributes as JSON.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import tvm
from tvm import relax

from ..tir.formula import OPERATORS

Shape = tuple[int, ...]

# The Relax operators in use, each with the attributes that matter.
STANDARD: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(OPERATORS, ()),
    "astype": ("dtype",),
    "broadcast_to": ("shape",),
    "concat": ("axis",),
    "image.resize2d": (
        "size",
        "layout",
        "method",
        "coordinate_transformation_mode",
        "rounding_method",
    ),
    "matmul": (),
    "nn.attention": ("scale",),
    "nn.attention_bias": ("scale",),
    "nn.conv2d": ("strides", "padding", "dilation", "data_layout"),
    "nn.conv3d": ("strides", "padding", "dilation", "data_layout"),
    "nn.group_norm": ("num_groups", "channel_axis", "axes", "epsilon"),
    "nn.layer_norm": ("axes", "epsilon"),
    "nn.pad": ("pad_width",),
    "nn.rms_norm": ("axes", "epsilon"),
    "permute_dims": ("axes",),
    "reshape": ("shape",),
    "strided_slice": ("axes", "begin", "end"),
}


@dataclass(eq=False)
class Node:
    """A value. It is `fixed` if it depends on no input, and so is worked out once per weights."""

    op: str
    args: Sequence[Node]
    attrs: dict[str, Any]
    expr: Any
    fixed: bool
    # None stands for the function's result.
    users: list[Node | None] = field(default_factory=list)
    shape: Shape = field(init=False)
    dtype: str = field(init=False)

    def __post_init__(self) -> None:
        self.shape = tuple(int(size) for size in self.expr.ty.shape.values)
        self.dtype = str(self.expr.ty.dtype)

    @property
    def target(self) -> str:
        """Its operator's name in a pattern. PyTorch's go by their ATen names."""
        return self.attrs.get("op", self.op)

    @property
    def only_user(self) -> Node | None:
        return self.users[0] if len(self.users) == 1 else None


class Function:
    """The live part of a module's "main", whose first `num_input` parameters are not weights."""

    def __init__(self, module: tvm.IRModule) -> None:
        main = module["main"]
        self.attrs = dict(main.attrs)
        inputs = int(self.attrs["num_input"])
        self.params = [
            Node("input" if i < inputs else "weight", (), {"index": i}, var, i >= inputs)
            for i, var in enumerate(main.params)
        ]
        self._known = {node.expr: node for node in self.params}
        *bindings, result = (b for block in main.body.blocks for b in block.bindings)
        for binding in bindings:
            self._known[binding.var] = self._read(binding.var, binding.value)
        self.outputs = [self._known[var] for var in result.value.fields]
        for output in self.outputs:
            output.users.append(None)
        self.nodes: list[Node] = []
        for node in (self._known[binding.var] for binding in reversed(bindings)):
            if node.users:
                self.nodes.append(node)
                for arg in node.args:
                    arg.users.insert(0, node)
        self.nodes.reverse()

    def _read(self, var: Any, call: Any) -> Node:
        op, args = call.op.name.removeprefix("relax."), list(call.args)
        if op == "call_pure_packed":
            op, attrs, args = args[0].global_symbol, json.loads(args[1].value), args[2:]
        elif op in ("reshape", "broadcast_to", "strided_slice"):
            attrs = {name: _plain(arg) for name, arg in zip(STANDARD[op], args[1:], strict=False)}
            args = args[:1]
        else:
            given = {"size": args.pop()} if op == "image.resize2d" else {}
            attrs = {
                name: _plain(given[name] if name in given else getattr(call.attrs, name))
                for name in STANDARD[op]
            }
            args = list(args[0].fields) if op == "concat" else args
        nodes = [self._known.get(arg) or _constant(arg.value.numpy().item()) for arg in args]
        return Node(op, nodes, attrs, var, all(node.fixed for node in nodes))


def _plain(value: Any) -> Any:
    if isinstance(value, relax.ShapeExpr):
        return _plain(value.values)
    if isinstance(value, relax.Tuple):
        return _plain(value.fields)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Iterable) and not isinstance(value, tvm.ir.Expr):
        return [_plain(item) for item in value]
    return getattr(value, "value", value)


def _constant(value: float) -> Node:
    return Node("constant", (), {"value": value}, relax.const(value, "float32"), True)


class Emitter:
    """Appends to a new function. `emitter[node]` is the new form of a node of the old one."""

    constant = staticmethod(_constant)

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self._builder = builder
        self.renewed: dict[Node, Node] = {}
        # What nothing reads, but must be computed. These follow the function's own outputs.
        self.kept: list[Node] = []

    def __getitem__(self, node: Node) -> Node:
        return self.renewed.get(node, node)

    def __call__(self, op: str, *args: Node, **attrs: Any) -> Node:
        exprs: list[Any] = [arg.expr for arg in args]
        typed = dict(attrs)
        if "scale" in attrs:
            typed["scale"] = tvm.tirx.FloatImm("float32", attrs["scale"])
        call = attrgetter(op)(relax.op)(*([exprs] if op == "concat" else exprs), **typed)
        return self._bind(op, args, attrs, call)

    def packed(
        self,
        op: str,
        args: Sequence[Node],
        attrs: dict[str, Any],
        shape: Shape,
        dtype: str = "float32",
    ) -> Node:
        call = relax.call_pure_packed(
            op,
            tvm.ir.StringImm(json.dumps(attrs)),
            *(arg.expr for arg in args),
            ty_args=relax.TensorType(shape, dtype),
        )
        return self._bind(op, args, attrs, call)

    def like(self, node: Node, args: Sequence[Node] | None = None, **changes: Any) -> Node:
        """Emit an old node again, perhaps with other arguments or attributes."""
        args = [self[arg] for arg in node.args] if args is None else args
        if node.op in STANDARD:
            return self(node.op, *args, **node.attrs | changes)
        return self.packed(node.op, args, node.attrs | changes, node.shape, node.dtype)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        """One size may be -1, as in PyTorch."""
        shape = [math.prod(x.shape) // -math.prod(shape) if n == -1 else n for n in shape]
        if x.op == "reshape" and x.shape != tuple(shape):
            x = x.args[0]
        return x if x.shape == tuple(shape) else self("reshape", x, shape=list(shape))

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        if x.op == "permute_dims":
            x, axes = x.args[0], [x.attrs["axes"][axis] for axis in axes]
        return x if list(axes) == sorted(axes) else self("permute_dims", x, axes=list(axes))

    def slice(self, x: Node, axis: int, begin: int, end: int) -> Node:
        axis %= len(x.shape)
        if (begin, end) == (0, x.shape[axis]):
            return x
        return self("strided_slice", x, axes=[axis], begin=[begin], end=[end])

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self("astype", x, dtype=dtype)

    def _bind(self, op: str, args: Sequence[Node], attrs: dict[str, Any], call: Any) -> Node:
        return Node(op, args, attrs, self._builder.emit(call), all(arg.fixed for arg in args))


def write(
    params: Sequence[Node], attrs: dict[str, Any], body: Callable[[Emitter], list[Node]]
) -> tvm.IRModule:
    """Make a module whose "main" returns what `body` emits."""
    builder = relax.BlockBuilder()
    with builder.function("main", [param.expr for param in params], attrs=attrs):
        with builder.dataflow():
            outputs = body(Emitter(builder))
            result = builder.emit_output(relax.Tuple([output.expr for output in outputs]))
        builder.emit_func_output(result)
    return builder.get()


def rewrite(function: Function, rule: Callable[[Emitter, Node], Node | None]) -> tvm.IRModule:
    """Replace each node by what `rule` emits for it. None keeps the node."""

    def body(emit: Emitter) -> list[Node]:
        for node in function.nodes:
            emit.renewed[node] = rule(emit, node) or emit.like(node)
        return [*(emit[output] for output in function.outputs), *emit.kept]

    return relax.transform.DeadCodeElimination()(write(function.params, function.attrs, body))
