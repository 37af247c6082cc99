"""The frame of each target's `choose_kernels` pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from ..tir.launch import BaseLaunch
from .ir import Emitter, Function, Module, Node, rewrite
from .passes.patterns import PRODUCTS, STATISTICS, to_rows
from .state import BuildState

State = TypeVar("State", bound=BuildState)


@dataclass
class Chooser(Generic[State]):
    """Emits the kernels of one `node`, by calling the method that has its operator's name."""

    emit: Emitter
    state: State
    node: Node

    operators: ClassVar[Sequence[str]] = (*PRODUCTS, *STATISTICS, "pointwise")

    @classmethod
    def run(cls, module: Module, state: State) -> Module:
        def rule(emit: Emitter, node: Node) -> Node | None:
            chooser, args = cls(emit, state, node), [emit[arg] for arg in node.args]
            if node.op not in cls.operators:
                return chooser.other(args)
            return emit.reshape(getattr(chooser, node.op)(*args), node.shape)

        return rewrite(Function(module), rule)

    def other(self, args: Sequence[Node]) -> Node | None:
        """What stands for an operator that has no kernel. None keeps it."""
        return None

    def launch(self, launch: BaseLaunch, args: Sequence[Node], **attrs: Any) -> Node:
        rows, attrs = [to_rows(self.emit, arg) for arg in args], self.state.register(launch) | attrs
        return self.emit.packed("kernel", rows, attrs, launch.shape, launch.dtype)

    def join_heads(self, x: Node) -> Node:
        return self.emit.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
