"""The figures that the docs quote, kept in results.json and results.md as they arrive."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from traceback import print_exc

from accel import machine
from accel.errors import summarise
from accel.tools import files
from benchmarks.plan import Plan

SCHEMA_VERSION = 1
FAILURES = "Failures"
_FORMATS = {
    "s": "{:.4g} s",
    "x": "{:.2f}x",
    "GiB": "{:.2f} GiB",
    "relative L2": "{:.1e}",
    "share": "{:.2%}",
}
_PICTURES = {"compare": ["times*.svg"], "quality": ["ddim.png", "*vae*.png"]}


@dataclass(frozen=True)
class Figure:
    """One cell of a table."""

    table: str
    row: str
    column: str
    value: float | str
    unit: str

    @property
    def text(self) -> str:
        return " ".join(_FORMATS.get(self.unit, "{}").format(self.value).replace("|", "/").split())


def or_failure(label: str, figures: Iterator[Figure]) -> Iterator[Figure]:
    """Turn an exception into a row, so that the rest of a long run is still measured."""
    try:
        yield from figures
    except Exception as error:
        print_exc()
        yield Figure(FAILURES, label, "cause", summarise(error), "text")


class Summary:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._versions = plan, machine.versions("openvino")
        self.figures: list[Figure] = []
        # Ratios count only within a run, so runs are never merged, and never replace each other.
        patterns = ["results.json", "results.md"]
        for section in plan.sections:
            patterns += [f"{section}.json", f"{section}-*.json", *_PICTURES.get(section, [])]
        for file in (file for pattern in patterns for file in plan.out.glob(pattern)):
            files.require_writable(file, files.none_is_ours, plan.overwrite)
        self.save()

    def markdown(self) -> str:
        plan, (width, height) = self._plan, self._plan.size
        heading = (
            f"{'Toy models' if plan.tiny else 'Medians'} on {machine.processor()}. SD 1.5 is at "
            f"{width}x{height}. accel's backend is {plan.backend}, and its target is "
            f"{plan.target or 'this processor'}."
        )
        versions = ", ".join(f"{name} {version}" for name, version in self._versions.items())
        titles = dict.fromkeys(figure.table for figure in self.figures)
        return "\n\n".join([heading, versions, *map(self._table, titles)]) + "\n"

    def save(self) -> None:
        document = {
            "schema_version": SCHEMA_VERSION,
            "processor": machine.processor(),
            "versions": self._versions,
            "plan": asdict(self._plan),
            "figures": [asdict(figure) for figure in self.figures],
        }
        texts = {"json": json.dumps(document, indent=1, default=str), "md": self.markdown()}
        for suffix, text in texts.items():
            file = self._plan.out / f"results.{suffix}"
            files.write(file, [text.encode()], files.none_is_ours, overwrite=True)

    def _table(self, title: str) -> str:
        cells = {(f.row, f.column): f.text for f in self.figures if f.table == title}
        rows = dict.fromkeys(row for row, _ in cells)
        columns = dict.fromkeys(column for _, column in cells)
        lines = [
            [title, *columns],
            ["---"] * (len(columns) + 1),
            *([row, *(cells.get((row, column), "") for column in columns)] for row in rows),
        ]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
