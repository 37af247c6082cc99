"""From an exported program to the protocol's `Graph`, in a form that equal calls share."""

from __future__ import annotations

import hashlib
import itertools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import tree_leaves

from accel import flops
from accel.errors import UnsupportedError
from accel.protocol import Graph

aten = torch.ops.aten
_CONVOLUTIONS = ("aten.conv1d", "aten.conv2d", "aten.conv3d", "aten.conv_", "aten.convolution")
_MAY_RAISE = ("aten.linalg_cholesky.", "aten.linalg_inv.", "aten.linalg_solve.", "aten.inverse.")
CHANGES_A_TENSOR = "a call changes an input, a weight or a buffer in place"
_RESHAPES: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


def functional(program: ExportedProgram, autocast: bool) -> ExportedProgram:
    """Remove in-place operators and subgraphs, and spell out what autocast does."""
    for node in program.graph.find_nodes(op="call_function", target=aten.detach_.default):
        node.target = aten.detach.default
    if autocast or any(map(_is_impure, program.graph.nodes)):  # This pass is as slow as exporting.
        program.graph_module.recompile()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = program.run_decompositions({})
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise UnsupportedError(CHANGES_A_TENSOR)
    for node in program.graph.nodes:
        if _is_impure(node):
            raise UnsupportedError(f"it uses {node.target}, which has a subgraph or side effects")
        _require_not_random(node)
    return program


def require_nothing_lost(graph: fx.Graph, has_arrays: bool) -> None:
    """Refuse a graph with effects besides its result, which removing unused nodes would lose."""
    for node in graph.nodes:
        _require_not_random(node)
        if _updates_statistics(node):
            raise UnsupportedError(CHANGES_A_TENSOR)
        if not node.users and str(node.target).startswith(_MAY_RAISE):
            raise UnsupportedError(f"it calls {node.target} only to see whether that raises")
        # A trace copies the memory that `torch.from_numpy` shares.
        if has_arrays and node.target is aten.lift_fresh_copy.default and _is_exposed(node):
            raise UnsupportedError("it changes or returns a tensor that may be a NumPy array's")


def _is_exposed(node: fx.Node) -> bool:
    """Whether its memory is written to, or returned."""
    for user in node.users:
        is_first = user.all_input_nodes[0] is node
        if user.target in (operator.getitem, aten.detach_.default) or _may_alias(user):
            if is_first and _is_exposed(user):
                return True
        elif user.op == "output" or (_is_impure(user) and (is_first or "out" in user.kwargs)):
            return True
    return False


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


def assemble(nodes: Sequence[fx.Node], weights: dict[fx.Node, str]) -> Graph:
    inputs = [node for node in nodes if node.op == "placeholder" and node not in weights]
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in (*weights, *inputs, *(node for node in nodes if node.op != "placeholder")):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return Graph(fx.GraphModule(torch.nn.Module(), graph), tuple(weights.values()))


def peak_bytes(graph: Graph) -> int:
    """The most memory that the graph takes at once, if PyTorch runs it node by node."""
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
        if str(node.target).startswith(_CONVOLUTIONS):
            # oneDNN copies the input to a layout of its own, and then the result back.
            scratch = max(map(_bytes, (node, *node.all_input_nodes)))
            changes[time] += scratch
            changes[time + 1] -= scratch
    return max(itertools.accumulate(changes))


def count_flops(graph: Graph) -> int:
    """Without the products whose sizes depend on values."""
    counts = (
        flops.of_call(node.target, *fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"]))
        for node in graph.module.graph.nodes
        if flops.may_multiply(node.target)
    )
    return sum(count for count in counts if type(count) is int)


def _bytes(node: fx.Node) -> int:
    values = filter(torch.is_tensor, tree_leaves(node.meta.get("val")))
    return sum(x.numel() * x.itemsize for x in values if type(x.numel()) is int)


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
    for node in nodes:
        arguments = fx.node.map_aggregate((node.args, node.kwargs), name)
        value, result = node.meta.get("val"), None
        if torch.is_tensor(value):
            result = value.shape, None if any_strides else value.stride(), value.dtype
        target = _RESHAPES.get(node.target, node.target) if any_strides else node.target
        operation = node.op if node.op == "placeholder" else str(target)
        hashed.update(repr((operation, arguments, result)).encode())
    return hashed.hexdigest()


def _is_impure(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _updates_statistics(node: fx.Node) -> bool:
    """The norms' schemas do not say that they write to their running statistics."""
    if "_norm" not in str(node.target) or not isinstance(node.target, torch._ops.OpOverload):
        return False
    given = _arguments(node)
    by_name = "update_stats" in str(node.target)
    updates = given.get("training", given.get("use_input_stats", by_name))
    return bool(updates) and given.get("running_mean") is not None


def _arguments(node: fx.Node) -> dict[str, Any]:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = {argument.name: argument.default_value for argument in schema}
    return given | dict(zip(given, node.args, strict=False)) | node.kwargs


def _require_not_random(node: fx.Node) -> None:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return
    given = _arguments(node)
    chance = given.get("p") if "dropout" in str(node.target) else None
    switches = [chance, *map(given.get, ("train", "training", "dropout", "dropout_p"))]
    if not any(switch is not None and not switch for switch in switches):
        raise UnsupportedError(f"it draws random numbers, in {node.target}")
