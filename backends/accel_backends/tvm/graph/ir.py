"""A straight-line function of tensors, as plain Python nodes, and rewriting it.

The passes run for each size that a model is called with, so they must be quick.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel.sizes import Sizes, always_equal, dumps, loads

from .operators import STANDARD, Shape, has_state, result_shape, with_defaults


@dataclass(eq=False, repr=False, slots=True)  # Its text would repeat the graph for each path.
class Node:
    """A value. It is `fixed` if it depends on no input, and so is worked out once per weights."""

    op: str
    args: Sequence[Node]
    attrs: dict[str, Any]
    shape: Shape
    dtype: str
    fixed: bool
    # None stands for the function's result.
    users: list[Node | None] = field(default_factory=list)

    @property
    def target(self) -> str:
        """Its operator's name in a pattern. PyTorch's go by their ATen names."""
        return self.attrs.get("op", self.op)

    @property
    def only_user(self) -> Node | None:
        return self.users[0] if len(self.users) == 1 else None


@dataclass(frozen=True)
class Module:
    """What a pass takes and returns. The first `num_input` parameters are not weights."""

    params: Sequence[Node]
    nodes: Sequence[Node]
    outputs: Sequence[Node]
    attrs: dict[str, Any]

    def to_json(self) -> str:
        function = Function(self)
        constants = [x for node in function.nodes for x in node.args if x.op == "constant"]
        numbers = {x: n for n, x in enumerate((*function.params, *constants, *function.nodes))}
        rows = [
            [x.op, [numbers[arg] for arg in x.args], x.attrs, x.shape, x.dtype, x.fixed]
            for x in numbers
        ]
        return dumps([len(self.params), rows, [numbers[x] for x in function.outputs], self.attrs])

    @classmethod
    def from_json(cls, text: str | bytes, sizes: Sizes | None = None) -> Module:
        count, rows, outputs, function_attrs = loads(text, sizes or {})
        made: list[Node] = []
        for op, args, attrs, shape, dtype, fixed in rows:
            made.append(Node(op, [made[n] for n in args], attrs, tuple(shape), dtype, fixed))
        nodes = [node for node in made[count:] if node.op != "constant"]
        return cls(made[:count], nodes, [made[n] for n in outputs], function_attrs)


class Function:
    """A copy of the live part of a module, in which each node knows its users."""

    def __init__(self, module: Module) -> None:
        self.attrs, inputs = dict(module.attrs), module.attrs["num_input"]
        copies = {
            x: parameter(x.shape, x.dtype, is_weight=index >= inputs, index=index)
            for index, x in enumerate(module.params)
        }
        self.params = list(copies.values())
        live = set(module.outputs)
        for node in reversed(module.nodes):
            if node in live:
                live.update(node.args)
        self.nodes: list[Node] = []
        for node in filter(live.__contains__, module.nodes):
            args = [copies.get(x) or _constant(x.attrs["value"]) for x in node.args]
            copy = copies[node] = _node(node.op, args, node.attrs, node.shape, node.dtype)
            self.nodes.append(copy)
            for arg in args:
                arg.users.append(copy)
        self.outputs = [copies[output] for output in module.outputs]
        for output in self.outputs:
            output.users.append(None)


def parameter(shape: Shape, dtype: str, is_weight: bool = False, **attrs: Any) -> Node:
    return Node("weight" if is_weight else "input", (), attrs, tuple(shape), dtype, is_weight)


def _node(op: str, args: Sequence[Node], attrs: dict[str, Any], shape: Shape, dtype: str) -> Node:
    fixed = all([arg.fixed for arg in args]) and not has_state(op, attrs)
    return Node(op, args, attrs, shape, dtype, fixed)


def _constant(value: float) -> Node:
    return Node("constant", (), {"value": value}, (), "float32", True)


class Emitter:
    """Appends to a new function. `emitter[node]` is the new form of a node of the old one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.renewed: dict[Node, Node] = {}
        # What nothing reads, but must be computed. These follow the function's own outputs.
        self.kept: list[Node] = []

    def __getitem__(self, node: Node) -> Node:
        return self.renewed.get(node, node)

    def __call__(self, op: str, *args: Node, **attrs: Any) -> Node:
        """Emit one of the `STANDARD` operators."""
        attrs = with_defaults(op, attrs)
        shape = result_shape(op, [arg.shape for arg in args], attrs)
        return self._bind(op, args, attrs, shape, attrs.get("dtype", args[0].dtype))

    @staticmethod
    def constant(value: float) -> Node:
        with np.errstate(over="ignore"):
            return _constant(float(np.float32(value)))

    def packed(
        self,
        op: str,
        args: Sequence[Node],
        attrs: dict[str, Any],
        shape: Shape,
        dtype: str = "float32",
    ) -> Node:
        """Emit any other operator. Its attributes become what a stored plan would give back."""
        return self._bind(op, args, _with_lists(attrs), tuple(shape), dtype)

    def like(self, node: Node, args: Sequence[Node] | None = None, **changes: Any) -> Node:
        """Emit an old node again, perhaps with other arguments or attributes."""
        args = [self.renewed.get(arg, arg) for arg in node.args] if args is None else args
        if not changes and len(args) == len(node.args) and all(map(_is_alike, args, node.args)):
            return self._bind(node.op, args, node.attrs, node.shape, node.dtype)
        if node.op in STANDARD:
            return self(node.op, *args, **node.attrs | changes)
        return self.packed(node.op, args, node.attrs | changes, node.shape, node.dtype)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        """One size may be -1, as in PyTorch."""
        shape = [math.prod(x.shape) // -math.prod(shape) if n == -1 else n for n in shape]
        if x.op == "reshape" and not always_equal(x.shape, shape):
            x = x.args[0]
        return x if always_equal(x.shape, shape) else self("reshape", x, shape=list(shape))

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        if x.op == "permute_dims":
            x, axes = x.args[0], [x.attrs["axes"][axis] for axis in axes]
        return x if list(axes) == sorted(axes) else self("permute_dims", x, axes=list(axes))

    def slice(self, x: Node, axis: int, begin: int, end: int) -> Node:
        axis %= len(x.shape)
        if always_equal((begin, end), (0, x.shape[axis])):
            return x
        return self("strided_slice", x, axes=[axis], begin=[begin], end=[end])

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self("astype", x, dtype=dtype)

    def _bind(
        self, op: str, args: Sequence[Node], attrs: dict[str, Any], shape: Shape, dtype: str
    ) -> Node:
        self.nodes.append(_node(op, args, attrs, shape, dtype))
        return self.nodes[-1]


def _is_alike(a: Node, b: Node) -> bool:
    return a.dtype == b.dtype and (a.shape is b.shape or always_equal(a.shape, b.shape))


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _with_lists(each) for name, each in value.items()}
    return [*map(_with_lists, value)] if isinstance(value, list | tuple) else value


def write(
    params: Sequence[Node], attrs: dict[str, Any], body: Callable[[Emitter], list[Node]]
) -> Module:
    """Make a module that returns what `body` emits."""
    emit = Emitter()
    outputs = body(emit)
    return Module(params, emit.nodes, outputs, attrs)


def rewrite(function: Function, rule: Callable[[Emitter, Node], Node | None]) -> Module:
    """Replace each node by what `rule` emits for it. None keeps the node."""

    def body(emit: Emitter) -> list[Node]:
        for node in function.nodes:
            emit.renewed[node] = rule(emit, node) or emit.like(node)
        return [*(emit[output] for output in function.outputs), *emit.kept]

    return write(function.params, function.attrs, body)
