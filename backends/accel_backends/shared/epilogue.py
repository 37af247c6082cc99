"""What follows a convolution or linear layer that oneDNN can do as it writes the result."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from torch import fx

from .nodes import aten, is_fixed, may_alias, only_user, val

# By oneDNN's names.
_ACTIVATIONS = {aten.relu.default: "relu", aten.silu.default: "swish", aten.tanh.default: "tanh"}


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
        if others and not is_fixed(others[0]) and _form(others[0]) == _form(layer):
            last, residual, user = user, others[0], only_user(user)
    activation = _ACTIVATIONS.get(user.target) if user else None
    if user and activation and (residual is None or activation == "relu"):
        return Epilogue(user, residual, activation)
    return Epilogue(last, residual, "none")


def is_spent(node: fx.Node, user: fx.Node, fresh: Collection[object]) -> bool:
    """Whether `user` may overwrite it: a call in `fresh` made it, and nothing else reads it later."""
    others = [other for other in node.users if other is not user]
    return (
        node.target in fresh
        and not is_fixed(node)
        and [*user.args].count(node) == 1
        and all(other < user and not may_alias(other) for other in others)
    )


def _form(node: fx.Node) -> object:
    value = val(node)
    steps = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if size > 1]
    return value.shape, value.dtype, steps
