"""What a tuning job returns. It prints as a table, in notebooks too."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..records import GENERATED
from .clock import Clock
from .history import History

_HEADINGS = ("task", "calls", "share", "before ms", "after ms", "speed-up", "trials", "kernel")
_TEXT_COLUMNS = (0, len(_HEADINGS) - 1)


def time_left(histories: Sequence[History]) -> float:
    """The tasks' time with the records, as a fraction of their time without."""
    before = [history.calls * (history.seconds or 0) for history in histories]
    after = sum(seconds * history.ratio for seconds, history in zip(before, histories, strict=True))
    return after / sum(before) if any(before) else 1.0


def _kernel(history: History) -> str:
    choice = history.winner.choice if history.winner else {"kernel": "default"}
    if choice["kernel"] == GENERATED:
        return GENERATED
    parameters = (f"{name}={value}" for name, value in choice.items() if name != "kernel")
    return " ".join((choice["kernel"], *parameters))


@dataclass(frozen=True)
class TaskSummary:
    """Times are seconds for one call, and None if the job ended before it reached the task."""

    name: str
    calls: int
    share: float
    before: float | None
    after: float | None
    trials: int
    kernel: str

    @property
    def cells(self) -> tuple[str, ...]:
        times = ["-"] * 4
        if self.before and self.after:
            milliseconds = (f"{1000 * seconds:.3f}" for seconds in (self.before, self.after))
            times = [f"{self.share:.1%}", *milliseconds, f"{self.before / self.after:.2f}x"]
        return (self.name, str(self.calls), *times, str(self.trials), self.kernel)


@dataclass(frozen=True, repr=False)
class Summary:
    tasks: Sequence[TaskSummary]
    speedup: float  # of the tasks together
    trials: int
    earlier_trials: int
    failed_trials: int
    unfit_records: int
    unreadable_lines: int
    seconds: Mapping[str, float]  # by phase
    folder: Path
    findings: Sequence[str] = ()  # of the search for lossy layers

    @classmethod
    def of(cls, histories: Sequence[History], clock: Clock, **fields: Any) -> Summary:
        total = sum(history.calls * (history.seconds or 0) for history in histories)
        tasks = [
            TaskSummary(
                h.site.label,
                h.calls,
                h.calls * h.seconds / total if h.seconds else 0.0,
                h.seconds,
                h.seconds and h.seconds * h.ratio,
                len(h.trials),
                _kernel(h),
            )
            for h in histories
        ]
        trials = [record for history in histories for record in history.trials.values()]
        return cls(
            tasks=sorted(tasks, key=lambda task: -task.share),
            speedup=1 / time_left(histories),
            trials=len(trials),
            failed_trials=sum(record.error is not None for record in trials),
            seconds=clock.phases | {"other": max(clock.elapsed - sum(clock.phases.values()), 0)},
            **fields,
        )

    def _notes(self) -> list[str]:
        if not self.tasks:
            return ["Nothing to tune: the model has no dense layer, convolution or attention."]
        improved = sum(task.kernel != "default" for task in self.tasks)
        phases = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in self.seconds.items())
        notes = [
            f"{improved} of {len(self.tasks)} tasks got a faster kernel. Together the tasks run "
            f"{self.speedup:.2f}x as fast.",
            f"{self.trials} trials, of which {self.earlier_trials} are from earlier runs and "
            f"{self.failed_trials} failed.",
            f"This run took {sum(self.seconds.values()):.0f} s: {phases}.",
        ]
        unused = {
            "records do not fit this version of TVM or of accel": self.unfit_records,
            "lines are torn, damaged or from a later release": self.unreadable_lines,
        }
        notes += [f"{n} {why}. They are kept, and not used." for why, n in unused.items() if n]
        return [*self.findings, *notes, f"Records: {self.folder}"]

    def __repr__(self) -> str:
        rows = [_HEADINGS, *(task.cells for task in self.tasks)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join(
                cell.ljust(width) if i in _TEXT_COLUMNS else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        return "\n".join([*table, "", *self._notes()] if self.tasks else self._notes())

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        rows = [row("th", _HEADINGS), *(row("td", task.cells) for task in self.tasks)]
        notes = "<br>".join(map(html.escape, self._notes()))
        return f"<table>{''.join(rows)}</table><p>{notes}</p>"
