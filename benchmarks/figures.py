"""A figure is one measurement, which is also one cell of a table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from traceback import print_exc

TIME = "Time"
SAMPLE_TIME = "Sample: time"
FAILURES = "Failures"
_FORMATS = {
    "s": "{:.4g} s",
    "x": "{:.2f}x",
    "GiB": "{:.2f} GiB",
    "relative L2": "{:.1e}",
    "share": "{:.2%}",
    "count": "{}",
    "text": "{}",
}


@dataclass(frozen=True)
class Figure:
    table: str
    row: str
    column: str
    value: float | str
    unit: str

    @property
    def text(self) -> str:
        return _FORMATS[self.unit].format(self.value)

    def __str__(self) -> str:
        return f"{self.table} | {self.row} | {self.column}: {self.text}"


def failure(label: str, cause: str) -> Figure:
    return Figure(FAILURES, label, "cause", " ".join(cause.split())[:300].replace("|", "/"), "text")


def or_failure(label: str, figures: Iterator[Figure]) -> Iterator[Figure]:
    """Turn an exception into a row, so that the rest of a long run is still measured."""
    try:
        yield from figures
    except Exception as error:
        print_exc()
        yield failure(label, f"{type(error).__name__}: {error}")
