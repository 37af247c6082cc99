"""Keeps a run's figures on disk as they arrive, as Markdown and as JSON."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from accel import machine
from accel.tools import files
from benchmarks import chart
from benchmarks.figures import FAILURES, SAMPLE_TIME, TIME, Figure
from benchmarks.plan import Plan

SCHEMA_VERSION = 1


class Results:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._processor = machine.processor()
        self._versions = machine.versions("openvino")
        self._measured: list[Figure] = []
        # Ratios count only within a run, so runs are never merged, and never replace each other.
        for file in plan.outputs():
            files.require_writable(file, files.none_is_ours, plan.overwrite)
        self._save()

    @property
    def has_failures(self) -> bool:
        return any(figure.table == FAILURES for figure in self._measured)

    def add(self, figure: Figure) -> None:
        self._measured.append(figure)
        self._save()

    def markdown(self) -> str:
        plan, figures = self._plan, self._figures()
        heading = (
            f"{self._title}. accel's backend is {plan.backend}, its target is "
            f"{plan.target or 'this processor'}, and peers compute in "
            f"{'bf16' if machine.has_bf16() else 'fp32'}. A component's time is the best of at "
            f"least {plan.repeats} after its first call, and a picture is timed once. A language "
            f"model's times are medians of {plan.repeats} turns.\n\n"
            + ", ".join(f"{name} {version}" for name, version in self._versions.items())
        )
        titles = dict.fromkeys(figure.table for figure in figures)
        return "\n\n".join([heading, *(_table(title, figures) for title in titles)]) + "\n"

    def save_chart(self) -> None:
        if times := [figure for figure in self._measured if figure.table == TIME]:
            file = self._plan.out / "times.svg"
            with files.replacing(file, files.none_is_ours, self._plan.overwrite) as partial:
                chart.save(times, self._title, partial)

    @property
    def _title(self) -> str:
        subject, (width, height) = "Toy models" if self._plan.tiny else "SD 1.5", self._plan.size
        return f"{subject} at {width}x{height} on {self._processor}"

    def _figures(self) -> list[Figure]:
        times = [figure for figure in self._measured if figure.table == TIME]
        ours = {figure.column: float(figure.value) for figure in times if figure.row == "accel"}
        ratios = [
            Figure(
                "accel's speed-up", f"over {f.row}", f.column, float(f.value) / ours[f.column], "x"
            )
            for f in times
            if f.row != "accel" and f.column in ours
        ]
        others = [figure for figure in self._measured if figure.table != TIME]
        return [*times, *ratios, *others, *self._leads_in_the_sample()]

    def _leads_in_the_sample(self) -> Iterator[Figure]:
        cases: dict[str, dict[str, float]] = defaultdict(dict)
        for figure in self._measured:
            if figure.table == SAMPLE_TIME:
                cases[figure.row][figure.column] = float(figure.value)
        for case, times in cases.items():
            if (ours := times.pop("accel", None)) and times:
                peer = min(times, key=times.__getitem__)
                yield Figure(SAMPLE_TIME, case, "fastest peer", peer, "text")
                yield Figure(SAMPLE_TIME, case, "over the fastest peer", times[peer] / ours, "x")

    def _save(self) -> None:
        document = {
            "schema_version": SCHEMA_VERSION,
            "processor": self._processor,
            "versions": self._versions,
            "plan": asdict(self._plan),
            "figures": [asdict(figure) for figure in self._figures()],
        }
        texts = {"json": json.dumps(document, indent=1, default=str), "md": self.markdown()}
        for suffix, text in texts.items():  # This run has had both files since it began.
            file = self._plan.out / f"results.{suffix}"
            files.write(file, [text.encode()], files.none_is_ours, overwrite=True)


def _table(title: str, figures: list[Figure]) -> str:
    cells = {(f.row, f.column): f.text for f in figures if f.table == title}
    rows = dict.fromkeys(row for row, _ in cells)
    columns = dict.fromkeys(column for _, column in cells)
    lines = [
        [title, *columns],
        ["---"] * (len(columns) + 1),
        *([row, *(cells.get((row, column), "") for column in columns)] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
