"""Compute once what the converters write for each layer, such as an attention mask's bias."""

from typing import Any

from ..ir import Emitter, Function, Module, Node, rewrite
from ..operators import has_state
from ..state import BuildState


def run(module: Module, state: BuildState) -> Module:
    seen: dict[Any, Node] = {}

    def rule(emit: Emitter, node: Node) -> Node | None:
        if has_state(node.op, node.attrs):
            return None
        args = [repr(x.attrs) if x.op == "constant" else emit[x] for x in node.args]
        key = node.op, repr((node.attrs, node.shape)), node.dtype, *args
        return seen.get(key) or seen.setdefault(key, emit.like(node))

    return rewrite(Function(module), rule)
