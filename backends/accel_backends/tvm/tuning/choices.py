"""The records that builds use."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterable
from pathlib import Path

import tvm

from . import records, traces
from .interface import GENERATED, Choice, Site, Task, canonical
from .records import Record


def is_current(site: Site, choice: Choice) -> bool:
    """A trace from another TVM might still replay, but into code that nobody has measured."""
    if choice["kernel"] == GENERATED:
        return choice.get("tvm") == tvm.__version__
    return site.accepts(choice)


def fits(site: Site, choice: Choice) -> bool:
    if not is_current(site, choice):
        return False
    if choice["kernel"] == GENERATED:
        try:
            traces.replay(site.anchor(), choice["trace"])
        except Exception:  # TVM raises errors of many types for a trace that does not apply.
            return False
    return True


def winners(verdicts: Iterable[Record]) -> list[Record]:
    """The verdicts in favour, fastest first. Where merged jobs disagree, one against is enough."""
    ranked = sorted(verdicts, key=lambda record: (record.ratio, record.name))
    vetoed = {(record.task, record.name) for record in ranked if not record.use}
    return [r for r in ranked if r.ratio < 1 and (r.task, r.name) not in vetoed]


class Choices:
    """For each task, the candidates that beat the default on one target."""

    def __init__(self, verdicts: Iterable[Record] = ()) -> None:
        self._ranked: dict[Task, dict[str, Choice]] = {}
        for record in winners(verdicts):
            self._ranked.setdefault(record.task, {}).setdefault(record.name, record.choice)

    @classmethod
    def read(cls, tuning_dir: Path | None, target: str) -> Choices:
        return cls(records.read(tuning_dir, target, records.VERDICTS)[0] if tuning_dir else ())

    @property
    def key(self) -> str | None:
        ranked = sorted((t.operator, t.shape, *names) for t, names in self._ranked.items())
        return hashlib.sha256(canonical(ranked).encode()).hexdigest() if ranked else None

    def choose(self, site: Site) -> Choice | None:
        if not self._ranked or site.task not in self._ranked:
            return None
        choice = next((c for c in self._ranked[site.task].values() if fits(site, c)), None)
        if choice is None:
            warnings.warn(
                "accel: some tuning records do not fit this version of TVM or of accel. They are "
                "kept, and default kernels are built instead. Tune again to replace them.",
                stacklevel=1,
            )
        return choice
