"""Concatenate whole products and then slice them, where a model slices and then concatenates.

Joint attention does that to the text's and the picture's Q, K and V. Each product can write
straight into the concatenation, while its slices would be copied.
"""

from ..ir import Emitter, Function, Module, Node, rewrite
from ..state import BuildState
from .patterns import bias_addition, is_dense


def _is_product(node: Node) -> bool:
    return is_dense(node) or any(is_dense(x) and bias_addition(x) is node for x in node.args)


def _channels(part: Node) -> Node | None:
    """The slice of a product's channels that this is, perhaps with its heads split off."""
    sliced = part.args[0] if part.op == "reshape" else part
    if sliced.op != "strided_slice" or len(sliced.shape) != 3 or sliced.attrs["axes"] != [2]:
        return None
    return sliced if sliced.shape[:2] == part.shape[:2] and _is_product(sliced.args[0]) else None


def run(module: Module, state: BuildState) -> Module:
    function, slices = Function(module), dict[Node, list[Node]]()
    for node in function.nodes:
        if node.op == "concat" and node.attrs["axis"] == 1:
            found = list(filter(None, map(_channels, node.args)))
            if len(found) == len(node.args):
                places = {(repr(x.attrs), x.args[0].shape[2]) for x in found}
                slices |= {node: found} if len(places) == 1 else {}
    if not slices:
        return module
    joined, wholes = {x for each in slices.values() for x in each}, dict[tuple[Node, ...], Node]()

    def rule(emit: Emitter, node: Node) -> Node | None:
        products = tuple(each.args[0] for each in slices.get(node, ()))
        # In a batch, a part's tokens no longer lie evenly spaced, which its other users may need.
        if not products or not all(x.shape[0] == 1 or joined >= {*x.users} for x in products):
            return None
        if products not in wholes:
            wholes[products] = emit("concat", *(emit[x] for x in products), axis=1)
        return emit.reshape(emit.like(slices[node][0], [wholes[products]]), node.shape)

    return rewrite(function, rule)
