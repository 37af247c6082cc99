"""The operators that have a choice of kernels."""

from collections.abc import Sequence
from typing import Protocol

import tvm

from .records import GENERATED, Choice, Task
from .tir import traces


class Site(Protocol):
    """A fused operator in a graph. Sites are hashable, and equal if they run the same kernels."""

    @property
    def task(self) -> Task: ...

    @property
    def label(self) -> str:
        """The task in a few words."""

    @property
    def flops(self) -> int: ...

    @property
    def tolerance(self) -> float:
        """How far, in relative L2, a candidate's result may be from the default kernel's."""

    def space(self) -> Sequence[Choice]:
        """The templates' candidates, with each template's likeliest one first."""

    def accepts(self, choice: Choice) -> bool:
        """Whether a template can safely be built with these parameters, which come from a file."""
        return choice in self.space()

    def anchor(self) -> tvm.tirx.PrimFunc | None:
        """The task as unscheduled TensorIR, if a schedule of it can stand in for the templates."""
        return None

    def is_current(self, choice: Choice) -> bool:
        """A trace from another TVM might still replay, but into code that nobody has measured."""
        if choice["kernel"] == GENERATED:
            return choice.get("tvm") == tvm.__version__
        return self.accepts(choice)

    def fits(self, choice: Choice) -> bool:
        if (current := self.is_current(choice)) and choice["kernel"] == GENERATED:
            try:
                traces.replay(self.anchor(), choice["trace"])
            except Exception:  # TVM raises errors of many types for a trace that does not apply.
                return False
        return current
