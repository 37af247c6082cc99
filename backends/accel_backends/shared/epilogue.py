"""What follows a convolution or linear layer that oneDNN can do as it writes the result."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from .nodes import CAST, CONV, DECONV, LINEAR, aten, calls, is_fixed, may_alias, only_user, val

# By oneDNN's names.
_ACTIVATIONS: dict[Any, str] = {
    aten.relu.default: "relu",
    aten.silu.default: "swish",
    aten.tanh.default: "tanh",
}


# Short of overflow, these make no NaN from finite values.
_KEEP_FINITE = (
    *(CONV, DECONV, LINEAR, CAST, aten.add.Tensor, aten.relu.default, aten.cat.default),
    *(aten.max_pool2d.default, aten.adaptive_avg_pool2d.default, aten.clone.default),
)


def mark_fusable_relus(graph: fx.Graph) -> None:
    """oneDNN's ReLU turns a NaN into 0, so fuse only where a NaN could only come from an input.

    Those inputs are marked too, and the program tests that they are finite.
    """
    origins: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.nodes:
        if is_fixed(node):
            origins[node] = set()
        elif node.op == "placeholder":
            origins[node] = {node}
        elif node.op == "call_function" and (node.target in _KEEP_FINITE or may_alias(node)):
            sources = [origins.get(source) for source in node.all_input_nodes]
            if None not in sources:
                origins[node] = set().union(*filter(None, sources))
    for node in filter(origins.__contains__, calls(graph, aten.relu.default)):
        node.meta["fusable"] = True
        for source in origins[node]:
            source.meta["must_be_finite"] = True


class Epilogue(NamedTuple):
    """`last` is `activation(layer + residual)`. With a residual, the activation is ReLU or none."""

    last: fx.Node
    residual: fx.Node | None
    activation: str


def epilogue(layer: fx.Node, with_residual: bool) -> Epilogue:
    last, residual = layer, None
    user = only_user(last)
    if with_residual and user and user.target is aten.add.Tensor and not user.kwargs:
        others = [node for node in user.all_input_nodes if node is not layer]
        if others and not is_fixed(others[0]) and _layout(others[0]) == _layout(layer):
            last, residual, user = user, others[0], only_user(user)
    activation = _ACTIVATIONS.get(user.target) if user else None
    if user and activation and (user.meta.get("fusable") if activation == "relu" else not residual):
        return Epilogue(user, residual, activation)
    return Epilogue(last, residual, "none")


def reuse_residuals(graph: fx.Graph, convolve: Any, convolve_into: Any) -> None:
    """Add into a residual, the last argument, that a convolution made and no later call reads.

    The order of the calls must be final.
    """
    for node in calls(graph, convolve):
        residual: Any = node.args[-1]
        is_convolution = residual and residual.target in (convolve, convolve_into)
        if is_convolution and residual not in node.args[:-1]:
            others = [other for other in residual.users if other is not node]
            if all(other < node and not may_alias(other) for other in others):
                node.target = convolve_into


def _layout(node: fx.Node) -> object:
    value = val(node)
    steps = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if size > 1]
    return value.shape, value.dtype, steps
