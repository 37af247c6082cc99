"""The choices that tuning has recorded, as a build asks for them."""

from __future__ import annotations

import hashlib
import warnings
from pathlib import Path
from typing import Protocol

from . import records
from .records import Choice, Task, canonical


class Tunable(Protocol):
    @property
    def task(self) -> Task: ...

    def fits(self, choice: Choice) -> bool: ...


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

    def choose(self, site: Tunable) -> Choice | None:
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
