"""Questions that several passes ask of a node."""

import math

from ..ir import Emitter, Node, Shape

Rows = tuple[int, int, int]
# These only change how memory is looked at.
VIEWS = ("reshape", "permute_dims", "strided_slice", "broadcast_to")
CONVOLUTIONS = ("nn.conv2d", "nn.conv3d")
# These exist once operators are fused.
PRODUCTS, STATISTICS = ("layer", "attention"), ("row_statistics", "group_statistics")


def as_rows(shape: Shape) -> Rows:
    """A shape as the kernels see it: (batch, rows, columns)."""
    if len(shape) < 2:
        return 1, 1, math.prod(shape)
    return shape[0], math.prod(shape[1:-1]), shape[-1]


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def to_rows(emit: Emitter, x: Node) -> Node:
    return emit.reshape(x, as_rows(x.shape))


def turn(emit: Emitter, x: Node) -> Node:
    """Transpose each of a batch of matrices."""
    rank = len(x.shape)
    return emit.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def origin(node: Node) -> Node:
    """What it is a view of, or else itself."""
    return origin(node.args[0]) if node.op in VIEWS else node


def sources(node: Node) -> list[Node]:
    """The origins of its arguments that depend on the call."""
    return [origin(arg) for arg in node.args if not arg.fixed]


def formula_operands(node: Node, formula: str) -> dict[int, Node]:
    """What a node's "prologue", "epilogue" or "formula" reads, by its steps' positions."""
    steps = {at: step for at, step in enumerate(node.attrs[formula]) if step[0] == "operand"}
    # A layer's arguments are its weights, its prologue's operands and its epilogue's.
    first = {"formula": 0, "prologue": 1, "epilogue": len(node.args) - len(steps)}[formula]
    return {at: node.args[first + step[1]] for at, step in steps.items()}


def suits_winograd(product: Node) -> bool:
    geometry = [product.attrs.get(name) for name in ("window", "stride", "dilation")]
    return geometry == [[3, 3], [1, 1], [1, 1]]


def is_dense(node: Node) -> bool:
    """Whether this multiplies an activation by a matrix of weights."""
    return node.op == "matmul" and not node.fixed and node.args[1].fixed


def bias_addition(product: Node) -> Node | None:
    """The node that adds a bias to a dense layer's product, if nothing else uses that."""
    user = product.only_user
    if user and user.op == "add" and user.args[0] is product:
        bias = user.args[1]
        if bias.fixed and bias.shape == product.shape[-1:]:
            return user
    return None
