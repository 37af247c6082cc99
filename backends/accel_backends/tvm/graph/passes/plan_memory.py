"""The last pass: from Relax to a `Plan`, a list of calls on places in one arena.

Reshapes, permutations and slices become strides. Kernels write straight into the concatenation or
the output that they are part of. What depends only on weights becomes a recipe, which the runtime
follows when those weights change.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...runtime.layout import dense_strides, reshaped_strides, round_up
from ...runtime.plan import Buffer, Operation, Plan, Step, View
from ..ir import Function, Module, Node, Shape
from . import in_place, work_done_once
from .patterns import CONVOLUTIONS, VIEWS

ALIGNMENT = 64
# An output of so many values is copied out at once, which frees what it is a view of.
LARGE_OUTPUT = 2**16
# A kernel's step for a copy of fp32 values from one view to another, if the target has one.
LowerCopy = Callable[[View, View], Step | None]


def _library_flops(node: Node) -> int:
    outputs = 2 * math.prod(node.shape)
    if node.op == "matmul":
        return outputs * node.args[1].shape[0]
    if node.op in CONVOLUTIONS:
        return outputs * math.prod(node.args[1].shape[1:])
    if node.op.startswith("nn.attention"):
        q, k, _ = (arg.shape for arg in node.args[:3])
        return (outputs + 2 * math.prod(q)) * k[1]
    if node.op == "attend":  # A build cannot know what the cache holds, but only its own tokens.
        q = node.args[0].shape
        return (outputs + 2 * math.prod(q)) * (1 if node.attrs["decoding"] else q[0])
    return node.attrs.get("flops", 0)


def _viewed(view: View, node: Node) -> View | None:
    """The place of `node`, if it is only another way to look at `view`."""
    strides: Any = view.strides
    if node.op == "reshape":
        strides = reshaped_strides(view.shape, view.strides, node.shape)
    elif node.op == "permute_dims":
        strides = [view.strides[axis] for axis in node.attrs["axes"]]
    elif node.op == "broadcast_to":
        strides = [0] * (len(node.shape) - len(view.shape)) + view.steps
    else:
        view = view.narrowed(node.attrs["axes"][0], node.attrs["begin"][0], node.shape)
    return None if strides is None else replace(view, shape=node.shape, strides=tuple(strides))


@dataclass
class _Planner:
    function: Function
    vector: int
    lower_copy: LowerCopy
    spares_work: bool

    def __post_init__(self) -> None:
        self.weights = self.function.attrs["weights"]
        self.input_count = len(self.function.params) - len(self.weights)
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.views: dict[Node, View] = {}
        self.prepared: dict[tuple[Node, bool], View] = {}
        self.flops = {"kernel": 0, "library": 0}

    def plan(self) -> Plan:
        for index, node in enumerate(self.function.params[: self.input_count]):
            self.views[node] = self.allocate(node.shape, node.dtype, kind="input", at=index)
        live = [node for node in self.function.nodes if not node.fixed]
        for node in live:
            if node.op == "concat":
                self.reserve_parts(node)
        layouts = self.function.attrs["outputs"]
        results, early = self.function.outputs[: len(layouts)], {}
        for node in live:
            self.views[node] = self.place(node)
            if node in results and math.prod(node.shape) >= LARGE_OUTPUT:
                at = results.index(node)
                early[at] = self.output(node, **layouts[at])
        outputs = [early.get(at) or self.output(x, **layouts[at]) for at, x in enumerate(results)]
        for kept in self.function.outputs[len(layouts) :]:
            self.read(kept)  # One that depends only on weights has no step, and gets its recipe.
        share = self.flops["library"] / max(sum(self.flops.values()), 1)
        stages = work_done_once.run(self.buffers, self.steps) if self.spares_work else []
        return Plan(self.buffers, self.steps, outputs, self.assign_offsets(), share, stages)

    def allocate(self, shape: Shape, dtype: str, kind: str = "arena", **fields: Any) -> View:
        self.buffers.append(Buffer(kind, dtype, math.prod(shape), **fields))
        return View(len(self.buffers) - 1, 0, shape, dense_strides(shape))

    def dtype(self, view: View) -> str:
        return self.buffers[view.buffer].dtype

    def copy(self, source: View, target: View | None = None) -> View:
        target = target or self.allocate(source.shape, self.dtype(source))
        is_live_fp32 = self.dtype(source) == "float32" and not self.buffers[source.buffer].recipe
        step = self.lower_copy(source, target) if is_live_fp32 else None
        if step and self.dtype(target) != "float32":  # Only an output, which is dense, is cast.
            staged = replace(target, buffer=self.allocate(target.shape, "float32").buffer)
            return self.copy(self.copy(source, staged), target)
        self.steps.append(step or Step("copy", {}, [source], target))
        return target

    def suits_kernel(self, view: View) -> bool:
        """Whether its columns are adjacent, and each row starts on a whole vector."""
        *outer, last = view.steps
        vector = math.gcd(view.shape[-1], self.vector)
        adjacent = last == 1 or view.shape[-1] <= 1
        return adjacent and all(step % vector == 0 for step in (view.offset, *outer))

    def read(self, node: Node, by_kernel: bool = False) -> View:
        if not node.fixed:
            view = self.views[node]
            return self.copy(view) if by_kernel and not self.suits_kernel(view) else view
        if (node, by_kernel) not in self.prepared:
            self.prepared[node, by_kernel] = self.allocate(
                node.shape, node.dtype, "packed" if by_kernel else "fixed", recipe=self.recipe(node)
            )
        return self.prepared[node, by_kernel]

    def recipe(self, result: Node) -> list[Operation]:
        operations: list[Operation] = []
        done: dict[Node, int] = {}

        def visit(node: Node) -> int:
            if node not in done:
                args, attrs = [visit(arg) for arg in node.args], node.attrs
                if node.op == "weight":
                    name = self.weights[attrs["index"] - self.input_count]
                    attrs = {"name": name, "shape": node.shape}
                operations.append(Operation(node.op, attrs, args))
                done[node] = len(operations) - 1
            return done[node]

        visit(result)
        return operations

    def reserve_parts(self, concat: Node) -> None:
        """Give the kernels that feed a concatenation their places in its result."""
        whole = self.views[concat] = self.allocate(concat.shape, concat.dtype)
        axis, begin = concat.attrs["axis"], 0
        for part in concat.args:
            source = part.args[0] if part.op == "reshape" else part
            place = whole.narrowed(axis, begin, part.shape)
            strides = reshaped_strides(part.shape, place.strides, source.shape)
            if source.op == "kernel" and strides is not None:
                view = replace(place, shape=source.shape, strides=strides)
                if self.suits_kernel(view):
                    self.views.setdefault(source, view)
            begin += part.shape[axis]

    def place(self, node: Node) -> View:
        if node.op in VIEWS:
            source = self.read(node.args[0])
            view = _viewed(source, node) or _viewed(self.copy(source), node)
            assert view
            return view
        out = self.views.get(node) or self.allocate(node.shape, node.dtype)
        args = [self.read(arg, node.op == "kernel") for arg in node.args]
        if node.op == "concat":
            axis, begin = node.attrs["axis"], 0
            for part in args:
                target = out.narrowed(axis, begin, part.shape)
                if not part.same_place(target):
                    self.copy(part, target)
                begin += part.shape[axis]
        elif node.op == "kernel":
            self.flops["kernel"] += node.attrs["flops"]
            self.steps.append(Step("kernel", node.attrs, args, out))
        else:
            self.flops["library"] += _library_flops(node)
            self.steps.append(Step(node.op, node.attrs, args, out))
        return out

    def output(self, node: Node, dtype: str, strides: list[int]) -> View:
        view = self.read(node)
        buffer, wanted = self.buffers[view.buffer], View(view.buffer, 0, node.shape, tuple(strides))
        whole = (buffer.kind, buffer.dtype, buffer.size) == ("arena", dtype, math.prod(node.shape))
        if whole and view.same_place(wanted):
            buffer.kind = "output"
            return wanted
        fresh = self.allocate(node.shape, dtype, "output")
        return self.copy(view, replace(wanted, buffer=fresh.buffer))

    def assign_offsets(self) -> int:
        """Put each buffer, largest first, in the lowest gap that is free throughout its life."""
        lives: dict[int, tuple[int, int]] = {}
        hosts = in_place.run(self.buffers, self.steps)
        for time, step in enumerate(self.steps):
            for view in (*step.args, step.out):
                if self.buffers[view.buffer].kind == "arena":
                    number = hosts.get(view.buffer, view.buffer)
                    lives[number] = lives.get(number, (time,))[0], time

        def size(number: int) -> int:
            return round_up(self.buffers[number].bytes, ALIGNMENT)

        placed: list[tuple[int, int, int, int]] = []
        for number in sorted(lives, key=size, reverse=True):
            (born, dead), offset = lives[number], 0
            for start, stop, _, _ in sorted(p for p in placed if p[2] <= dead and born <= p[3]):
                if offset + size(number) <= start:
                    break
                offset = max(offset, stop)
            self.buffers[number].at = offset
            placed.append((offset, offset + size(number), born, dead))
        for number, host in hosts.items():
            self.buffers[number].at = self.buffers[host].at
        return max((stop for _, stop, _, _ in placed), default=0)


def run(
    module: Module,
    vector: int = 1,
    lower_copy: LowerCopy = lambda *_: None,
    spares_work: bool = False,
) -> Plan:
    """Kernels may take each row as aligned to `vector` values, or to what divides its width.

    `spares_work` is for a runtime that can follow `work_done_once`.
    """
    return _Planner(Function(module), vector, lower_copy, spares_work).plan()
