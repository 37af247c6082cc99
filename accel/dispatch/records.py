"""What `accel.report` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from accel.support.table import Table, cell


@dataclass
class Record:
    """What one component has done since it was compiled. docs/api.md explains each field."""

    backend: str
    precision: str
    builds: int = 0
    cache_hits: int = 0
    compiled_calls: int = 0
    eager_calls: int = 0
    reason: str | None = None
    error: float | None = None
    library_share: float | None = None
    guard_seconds: float = 0.0
    artifacts: list[Path] = field(default_factory=list)
    moved: dict[str, str] = field(default_factory=dict)
    lossy: list[str] = field(default_factory=list)
    regions: list[str] = field(default_factory=list)
    divided: dict[str, str] = field(default_factory=dict)


_COLUMNS = {
    "backend": "",
    "precision": "",
    "builds": "",
    "cache_hits": "",
    "compiled_calls": "",
    "eager_calls": "",
    "error": ".1e",
    "library_share": ".1%",
    "reason": "",
}
_MOST_NAMED = 8


class Report(dict[str, Record]):
    """Records by component name, shown as a table."""

    plain: tuple[str, ...] = ()  # The model's other components.

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> Table:
        rows = [
            [name, *(cell(getattr(record, column), spec) for column, spec in _COLUMNS.items())]
            for name, record in self.items()
        ]
        notes = [_moved(name, record.moved) for name, record in self.items() if record.moved]
        notes += [
            f"{name} ran in {len(record.regions)} regions: {record.divided['']}."
            for name, record in self.items()
            if record.regions
        ]
        notes += [f"Not compiled: {', '.join(self.plain)}."] if self.plain else []
        return Table(["component", *_COLUMNS], rows, notes=notes)


def _moved(component: str, moved: dict[str, str]) -> str:
    layers = [f"{layer or 'itself'} to {form}" for layer, form in moved.items()]
    more = f", and {len(layers) - _MOST_NAMED} more" * (len(layers) > _MOST_NAMED)
    return f"Moved in {component}: {', '.join(layers[:_MOST_NAMED])}{more}."
