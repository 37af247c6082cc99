"""The operators that have a choice of kernels, and the choices that tuning has recorded."""

import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import tvm

from . import records
from .records import GENERATED, Choice, Task, canonical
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


class TunedChoices:
    """For each task, the candidates that beat the default on one target."""

    def __init__(self, tuning_dir: Path | None, target: str) -> None:
        verdicts = records.read(tuning_dir, target, records.VERDICTS)[0] if tuning_dir else ()
        self._ranked: dict[Task, dict[str, Choice]] = {}
        for record in records.winners(verdicts):
            self._ranked.setdefault(record.task, {}).setdefault(record.name, record.choice)

    @property
    def key(self) -> str | None:
        ranked = sorted((t.operator, t.shape, *names) for t, names in self._ranked.items())
        return hashlib.sha256(canonical(ranked).encode()).hexdigest() if ranked else None

    def choose(self, site: Site) -> Choice | None:
        if not self._ranked or site.task not in self._ranked:
            return None
        choice = next(filter(site.fits, self._ranked[site.task].values()), None)
        if choice is None:
            warnings.warn(
                "accel: some tuning records do not fit this version of TVM or of accel. They are "
                "kept, and default kernels are built instead. Tune again to replace them.",
                stacklevel=1,
            )
        return choice
