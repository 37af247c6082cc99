"""What `accel.report` returns."""

from __future__ import annotations

import html
from dataclasses import dataclass, field
from pathlib import Path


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


class Report(dict[str, Record]):
    """Records by component name, shown as a table."""

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for number, row in enumerate(self._rows())
            for tag in ["td" if number else "th"]
        ]
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def _rows(self) -> list[list[str]]:
        def cell(record: Record, column: str) -> str:
            value = getattr(record, column)
            return "-" if value is None else format(value, _COLUMNS[column])

        body = [[name, *(cell(record, c) for c in _COLUMNS)] for name, record in self.items()]
        return [["component", *_COLUMNS], *body]
