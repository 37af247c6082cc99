"""Editing an FX graph while keeping two facts about each node true.

`meta["val"]` is its value, without data. `meta["fixed"]` says that no input of the call affects it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from accel.sizes import add_call

aten = torch.ops.aten
HALF_DTYPES = (torch.float16, torch.bfloat16)
CONV, DECONV = aten.conv2d.default, aten.conv_transpose2d.input
LINEAR, ATTENTION = aten.linear.default, aten.scaled_dot_product_attention.default
CAST = aten._to_copy.default


def val(node: Any) -> Any:
    return node.meta["val"]


def is_fixed(node: Any) -> bool:
    """An optional argument that is left out counts as fixed."""
    return node is None or node.meta["fixed"]


def is_foreign(node: fx.Node) -> bool:
    """A custom operator may keep state, as a KV cache does. Each call of one stays as it is."""
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims")


def may_alias(node: fx.Node) -> bool:
    """Whether its result may share memory with its first argument."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return node.target is operator.getitem and may_alias(node.all_input_nodes[0])
    return any(result.alias_info for result in schema.returns) or shares_memory(node)


def shares_memory(node: fx.Node) -> bool:
    """Whether its fake value aliases its first argument's, as `einsum`'s may undeclared."""
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes[:1])]
    return sum(map(torch.is_tensor, values)) == 2 and torch._C._is_alias_of(*values)  # type: ignore[attr-defined]


def calls(graph: fx.Graph, *targets: Any) -> Iterator[fx.Node]:
    """The calls of these targets, or all, in order. Those erased meanwhile are skipped."""
    for node in list(graph.nodes):
        is_call = node.op == "call_function" and not node._erased
        if is_call and node.target in (targets or [node.target]):
            yield node


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, with defaults. `self` is named `input`."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    named = {each.name: each.default_value for each in schema}
    named |= dict(zip(named, node.args, strict=False)) | node.kwargs
    return {"input" if name == "self" else name: value for name, value in named.items()}


def ancestors(node: fx.Node) -> list[fx.Node]:
    """The nodes that it depends on, in topological order, ending with itself."""
    found: dict[fx.Node, None] = {}

    def visit(each: fx.Node) -> None:
        if each not in found:
            for source in each.all_input_nodes:
                visit(source)
            found[each] = None

    visit(node)
    return list(found)


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def infer(node: fx.Node) -> None:
    """Set its `val` and `fixed` from its arguments. The graph's fake mode, if any, must be on."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), val)
    describe(node, node.target(*args, **kwargs))  # type: ignore[operator]


def describe(node: fx.Node, value: Any) -> None:
    fixed = not is_foreign(node) and all(map(is_fixed, node.all_input_nodes))
    node.meta = {"val": value, "fixed": fixed}


def before(place: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call of an operator, or of a function that works on fake tensors."""
    with place.graph.inserting_before(place):
        node = add_call(place.graph, target, args, kwargs)
    infer(node)
    return node


def opaque(
    place: fx.Node, value: Any, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> fx.Node:
    """Add a call of a function that needs real tensors. `value` is None unless it returns one."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(function, args, kwargs)
    describe(node, value)
    return node


def cast(place: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if val(node).dtype == dtype else before(place, CAST, node, dtype=dtype)


def replace(old: fx.Node, new: fx.Node) -> None:
    """Also erases what only `old` needed, so that counts of users stay true."""
    old.replace_all_uses_with(new, lambda user: user is not new)
    unused = [old]
    while unused:
        node = unused.pop()
        if node.op == "call_function" and not node.users and not node._erased:
            unused += node.all_input_nodes
            node.graph.erase_node(node)


def dense_strides(value: torch.Tensor) -> tuple[int, ...]:
    """Strides in the same order as its own, with no gaps and no overlap."""
    if value.is_contiguous() or 0 in value.stride():
        return strides_in(range(value.ndim), value.shape)
    return strides_in(memory_order(value.stride(), value.shape), value.shape)


def memory_order(strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The dimensions, outermost first."""
    return sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))


def strides_in(order: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)
