"""From a recorded graph to the protocol's `Graph`, in a form that equal calls share."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves

from accel import flops
from accel.capture.fakes import is_convolution, kind_of
from accel.errors import UnsupportedError
from accel.protocol import Graph
from accel.sizes import add_copy, conditions, example

aten = torch.ops.aten
_MAY_RAISE = ("aten.linalg_cholesky.", "aten.linalg_inv.", "aten.linalg_solve.", "aten.inverse.")
CHANGES_A_TENSOR = "a call changes an input, a weight or a buffer in place"
_RESHAPES: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


def require_nothing_lost(graph: fx.Graph) -> None:
    """Refuse a graph with effects besides its result, which removing unused nodes would lose."""
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            require_not_random(node.target, node.args, node.kwargs)
            if _updates_statistics(node):
                raise UnsupportedError(CHANGES_A_TENSOR)
            if not node.users and str(node.target).startswith(_MAY_RAISE):
                raise UnsupportedError(f"it calls {node.target} only to see whether that raises")


def for_any_strides(graph: fx.Graph) -> None:
    """A build lays tensors out as it likes, so nothing may rely on the strides that were traced."""
    for node in graph.nodes:
        node.target = _RESHAPES.get(node.target, node.target)
        if str(node.target).startswith("aten.as_strided"):
            raise UnsupportedError("it uses as_strided, and a tensor is not contiguous")


def live_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the results need, in order, each placeholder just before its first use."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    ordered: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node in needed and node.op != "placeholder":
            ordered |= dict.fromkeys([*node.all_input_nodes, node])
    return list(ordered)


def assemble(
    nodes: Sequence[fx.Node], weights: dict[fx.Node, str], symbols: tuple[torch.SymInt, ...] = ()
) -> Graph:
    inputs = [node for node in nodes if node.op == "placeholder" and node not in weights]
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in (*weights, *inputs, *(node for node in nodes if node.op != "placeholder")):
        copies[node] = add_copy(graph, node, copies)
    return Graph(_LazyGraphModule(torch.nn.Module(), graph), tuple(weights.values()), symbols)


def memory_levels(graph: Graph) -> list[int]:
    """What the graph takes as PyTorch runs it node by node. Which is most may depend on sizes."""
    nodes = [node for node in graph.module.graph.nodes if node.op != "placeholder"]
    owners: dict[fx.Node, fx.Node] = {}
    last_uses: dict[fx.Node, int] = {}
    for time, node in enumerate(nodes):
        is_view = node.target is operator.getitem or _may_alias(node)
        owners[node] = owners.get(node.all_input_nodes[0], node) if is_view else node
        for used in (node, *node.all_input_nodes):
            last_uses[owners.get(used, used)] = time
    changes = [0] * (len(nodes) + 1)
    for time, node in enumerate(nodes):
        if owners[node] is node and not _may_alias(node):
            changes[time] += _bytes(node)
            changes[last_uses[node] + 1] -= _bytes(node)
        if is_convolution(node.target):
            # oneDNN copies the input to a layout of its own, and then the result back.
            scratch = max(map(_bytes, (node, *node.all_input_nodes)), key=example)
            changes[time] += scratch
            changes[time + 1] -= scratch
    return list({str(level): level for level in itertools.accumulate(changes)}.values())


def result_sizes(graph: Graph) -> list[int]:
    """The bytes of each operator's result, without repeats."""
    nodes = (node for node in graph.module.graph.nodes if node.op == "call_function")
    sizes = (_bytes(node) for node in nodes if not _may_alias(node))
    return list({str(size): size for size in sizes}.values())


def count_flops(graph: Graph) -> int:
    counted: dict[Any, int] = {}
    total = 0
    for node in graph.module.graph.nodes:
        if flops.may_multiply(node.target):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            if (key := (node.target, kind_of((args, [*kwargs.items()])))) not in counted:
                counted[key] = flops.of_call(node.target, args, kwargs)
            total += counted[key]
    return total


def _bytes(node: fx.Node) -> int:
    values = filter(torch.is_tensor, tree_leaves(node.meta.get("val")))
    return sum(x.numel() * x.itemsize for x in values)


def _may_alias(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten.dropout.default


def fingerprint(graph: Graph, any_strides: bool = False) -> str:
    """Equal for graphs that compute the same, on whichever device they were traced."""
    numbers: dict[fx.Node, int] = {}
    nodes: list[fx.Node] = []
    for node in graph.module.graph.nodes:
        if any_strides and node.target is aten.contiguous.default:
            numbers[node] = numbers[node.all_input_nodes[0]]
        else:
            numbers[node] = len(nodes)
            nodes.append(node)

    def name(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return f"%{numbers[argument]}"
        return "device" if isinstance(argument, torch.device) else argument

    hashed = hashlib.sha256(repr(graph.weights).encode())
    if graph.symbols:
        hashed.update(conditions(graph.symbols[0]).encode())
    for node in nodes:
        arguments = fx.node.map_aggregate((node.args, node.kwargs), name)
        value, result = node.meta.get("val"), None
        if torch.is_tensor(value):
            result = value.shape, None if any_strides else value.stride(), value.dtype
        target = _RESHAPES.get(node.target, node.target) if any_strides else node.target
        operation = node.op if node.op == "placeholder" else str(target)
        hashed.update(repr((operation, arguments, result)).encode())
    return hashed.hexdigest()


def _updates_statistics(node: fx.Node) -> bool:
    """The norms' schemas do not say that they write to their running statistics."""
    if "_norm" not in str(node.target):
        return False
    given = _arguments(node.target, node.args, node.kwargs)
    by_name = "update_stats" in str(node.target)
    updates = given.get("training", given.get("use_input_stats", by_name))
    return bool(updates) and given.get("running_mean") is not None


def _arguments(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    given = {argument.name: argument.default_value for argument in target._schema.arguments}
    return given | dict(zip(given, args, strict=False)) | kwargs


def require_not_random(target: Any, args: Any, kwargs: Any) -> None:
    if torch.Tag.nondeterministic_seeded not in target.tags:
        return
    given = _arguments(target, args, kwargs)
    chance = given.get("p") if "dropout" in str(target) else None
    switches = [chance, *map(given.get, ("train", "training", "dropout", "dropout_p"))]
    if not any(switch is not None and not switch for switch in switches):
        raise UnsupportedError(f"it draws random numbers, in {target}")
