"""Take from PyTorch the products that Relax has no operator for, if the target has their kernels.

These are products of two activations, those of a mixture of experts, and depthwise convolutions.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from ...runtime.library import encode_argument
from ..ir import Emitter, Function, Module, Node, rewrite
from ..state import BuildState
from .patterns import turn

Arguments = dict[str, Any]
# With fewer columns or terms, most of a register tile would be idle.
MIN_COLUMNS, MIN_TERMS = 16, 8
# Fewer rows do not repay the copy of the other side.
MIN_ROWS = 6


def _arguments(node: Node) -> Arguments:
    """A call of PyTorch's, by its schema's names."""

    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decoded, value))
        return (
            node.args[value["tensor"]] if isinstance(value, dict) and "tensor" in value else value
        )

    schema = attrgetter(node.attrs["op"])(torch.ops)._schema.arguments
    named = {each.name: each.default_value for each in schema}
    named |= dict(zip(named, node.attrs["args"], strict=False)) | node.attrs["kwargs"]
    return {name: decoded(value) for name, value in named.items()}


def _vector(
    emit: Emitter, op: str, tensors: list[Node], size: int, *args: Any, **kwargs: Any
) -> Node:
    """A call of PyTorch's."""
    attrs = {"op": f"aten.{op}", "args": args, "kwargs": kwargs, "flops": 0, "item": None}
    return emit.packed("torch", tensors, attrs, (size,))


def _range(emit: Emitter, count: int, step: int = 1, start: int = 0) -> Node:
    bounds, dtype = (start, start + count * step, step), encode_argument(torch.float32)
    return _vector(emit, "arange.start_step", [], count, *bounds, dtype=dtype)


def _experts(emit: Emitter, x: Node, matrices: Node, ends: Node, numbers: Node) -> Node:
    """A layer whose runs of rows each meet one of the (matrix, term, column) weights."""
    (count, terms, columns), rows = matrices.shape, math.prod(x.shape[:-1])
    weight = emit.reshape(emit.permute(matrices, [0, 2, 1]), (count * columns, terms, 1, 1))
    runs = emit("concat", *(emit.reshape(each, (1, 1, -1)) for each in (ends, numbers)), axis=1)
    attrs = {"in_size": (1, rows), "out_size": (1, rows), "parts": 1, "experts": count}
    attrs |= {"prologue": [("operand", 0, True, True)], "epilogue": [("product", 0)]}
    args = [weight, emit.reshape(x, (1, rows, terms)), runs]
    return emit.packed("layer", args, attrs, (1, rows, columns))


def _grouped(emit: Emitter, node: Node, given: Arguments) -> Node | None:
    x, matrices, ends, *others = given.values()
    if (len(x.shape), len(matrices.shape)) != (2, 3) or not matrices.fixed or any(others):
        return None
    numbers = _range(emit, matrices.shape[0])
    return _experts(emit, emit[x], emit[matrices], emit.cast(emit[ends], "float32"), numbers)


def _chosen(emit: Emitter, matrices: Node) -> tuple[Node, Node] | None:
    """The weights that a batch of matrices is, or is picked from, and the number of each."""
    if len(matrices.shape) != 3:
        return None
    if matrices.fixed:
        return emit[matrices], _range(emit, matrices.shape[0])
    if matrices.target != "aten.index.Tensor":
        return None
    weights, indices = _arguments(matrices).values()
    if not weights.fixed or len(weights.shape) != 3 or indices[1:] or indices[0].dtype != "int64":
        return None
    # PyTorch checks the indices, and counts negative ones from the end.
    tensors = [_range(emit, weights.shape[0]), emit[indices[0]]]
    args = [{"tensor": 0}, [{"tensor": 1}]]
    return emit[weights], _vector(emit, "index.Tensor", tensors, matrices.shape[0], *args)


def _product(emit: Emitter, left: Node, right: Node) -> Node | None:
    """Of two nodes of the old function, or of the new."""
    if min(len(left.shape), len(right.shape)) < 2 or left.shape[:-2] != right.shape[:-2]:
        return None
    *batch, rows, terms = left.shape
    shape = *batch, rows, right.shape[-1]
    if terms < MIN_TERMS or (left.fixed and right.fixed):
        return None
    if shape[-1] >= MIN_COLUMNS and (chosen := _chosen(emit, right)):
        ends = _range(emit, batch[0], step=rows, start=rows)
        return emit.reshape(_experts(emit, emit[left], chosen[0], ends, chosen[1]), shape)
    if shape[-1] == 1 and rows >= MIN_COLUMNS and (chosen := _chosen(emit, left)):
        x, matrices = turn(emit, emit[right]), turn(emit, chosen[0])
        ends = _range(emit, batch[0], start=1)
        return emit.reshape(_experts(emit, x, matrices, ends, chosen[1]), shape)
    if shape[-1] < MIN_COLUMNS or rows < MIN_ROWS:
        return None
    return emit.packed("batched_product", [emit[left], emit[right]], {}, shape)


def _matmul(emit: Emitter, node: Node, given: Arguments) -> Node | None:
    return _product(emit, *given.values())


def _scaled_sum(emit: Emitter, node: Node, given: Arguments) -> Node | None:
    addend, left, right, beta, alpha = given.values()
    if not (product := _product(emit, left, right)):
        return None

    def scaled(x: Node, factor: float) -> Node:
        return x if factor == 1 else emit("multiply", x, emit.constant(factor))

    product = scaled(product, alpha)
    return emit("add", product, scaled(emit[addend], beta)) if beta else product


def _einsum(emit: Emitter, node: Node, given: Arguments) -> Node | None:
    """One of two tensors, in which each letter is in at least two of the three places."""
    found = re.fullmatch(r"(\w+),(\w+)->(\w+)", given["equation"].replace(" ", ""))
    if not found or any(len(set(letters)) < len(letters) for letters in found.groups()):
        return None
    (first, second, result), (left, right) = found.groups(), given["tensors"]
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    if tuple(map(sizes.get, first)) != left.shape or not set(first) ^ set(second) <= set(result):
        return None
    batch = [each for each in result if each in first and each in second]
    rows, columns = ([x for x in result if x not in other] for other in (second, first))
    terms = [each for each in first if each not in result]

    def matrices(x: Node, letters: str, *groups: list[str]) -> Node:
        ordered = emit.permute(emit[x], [letters.index(each) for part in groups for each in part])
        return emit.reshape(ordered, [math.prod(map(sizes.__getitem__, part)) for part in groups])

    operands = (
        matrices(left, first, batch, rows, terms),
        matrices(right, second, batch, terms, columns),
    )
    if not (product := _product(emit, *operands)):
        return None
    order = batch + rows + columns
    apart = emit.reshape(product, [sizes[each] for each in order])
    return emit.permute(apart, [order.index(each) for each in result])


def _depthwise(emit: Emitter, node: Node, given: Arguments) -> Node | None:
    x, weight, bias = (given[name] and emit[given[name]] for name in ("input", "weight", "bias"))
    channels, rank = weight.shape[0], len(weight.shape)
    if len(x.shape) != rank or given["groups"] != channels:
        return None
    transposed = "output_padding" in given
    if (weight.shape[1], x.shape[1]) != (1, channels) or (
        transposed and max(given["dilation"]) > 1
    ):
        return None
    axes = {"in_size": x.shape[2:], "out_size": node.shape[2:], "window": weight.shape[2:]}
    axes |= {name: (given[name] * 2)[: rank - 2] for name in ("stride", "padding", "dilation")}
    # A line is a picture one pixel high.
    attrs = {name: [int(name != "padding"), *sizes][-2:] for name, sizes in axes.items()}
    filters = emit.permute(emit.reshape(weight, (1, channels, -1)), [0, 2, 1])
    bias = bias or emit("broadcast_to", emit.constant(0.0), shape=[channels])
    args = [emit.permute(x, [0, *range(2, rank), 1]), filters, bias]
    shape = node.shape[0], *node.shape[2:], channels
    result = emit.packed("depthwise", args, attrs | {"transposed": transposed}, shape)
    return emit.permute(result, [0, rank - 1, *range(1, rank - 1)])


_RULES: dict[str, Callable[[Emitter, Node, Arguments], Node | None]] = {
    **dict.fromkeys(("aten.matmul.default", "aten.bmm.default", "aten.mm.default"), _matmul),
    **dict.fromkeys(("aten.baddbmm.default", "aten.addmm.default"), _scaled_sum),
    **dict.fromkeys(("aten.conv1d.default", "aten.conv2d.default"), _depthwise),
    **dict.fromkeys(
        ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default"), _grouped
    ),
    **dict.fromkeys(("aten.conv_transpose1d.default", "aten.conv_transpose2d.input"), _depthwise),
    "aten.einsum.default": _einsum,
}


def _is_claimable(node: Node) -> bool:
    if node.target not in _RULES or node.fixed or node.dtype != "float32":
        return False
    return all(all(each.shape) for each in (node, *node.args))


def run(module: Module, state: BuildState) -> Module:
    if not state.claims_products or not any(map(_is_claimable, module.nodes)):
        return module

    def rule(emit: Emitter, node: Node) -> Node | None:
        found = _is_claimable(node) and _RULES[node.target](emit, node, _arguments(node))
        return emit.reshape(found, node.shape) if found else None

    return rewrite(Function(module), rule)
