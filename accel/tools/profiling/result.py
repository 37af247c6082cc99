"""What `accel.profile` returns, and its tables."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.errors import AccelError
from accel.support.table import Table
from accel.tools import files
from accel.tools.profiling import trace
from accel.tools.profiling.rows import Row, merged
from accel.tools.profiling.spans import Span

_TOP = 12
_GROUPINGS: dict[str, Callable[[Row], Hashable]] = {
    "operator": lambda row: (),
    "module": lambda row: row.module,
    "shape": lambda row: row.shapes,
}
_NUMBERS = ("calls", "ms", "ms a call", "self ms", "share", "GFLOP", "GFLOP/s", "of peak")
# Beyond this share of the unprofiled time, a table warns that its rows do not add up.
_AGREEMENT = 0.1
_LEAST_SHARE = 0.002
_NEGLIGIBLE = 0.005


@dataclass(frozen=True, repr=False, eq=False)
class Profile:
    """Where one call's time went. docs/profile.md explains each field."""

    rows: Sequence[Row]
    seconds: float
    profiled_seconds: float
    peaks: Mapping[str, float]
    calls: Mapping[tuple[str, str], int]
    backends: Mapping[str, str]
    notes: Sequence[str]
    _root: Span
    _modules: Mapping[Span, str]

    @property
    def overhead_seconds(self) -> float:
        """How much longer the call took under the profiler."""
        return max(self.profiled_seconds - self.seconds, 0.0)

    @property
    def row_seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def share_of_peak(self, row: Row) -> float | None:
        peak = self.peaks.get(row.arithmetic)
        return row.executed_flops / row.seconds / peak if peak and row.seconds else None

    def save_trace(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the profiled call as JSON, for https://ui.perfetto.dev or chrome://tracing.

        An earlier trace is replaced. Any other file is an error, unless `overwrite` is set.
        """
        about = {"seconds": self.seconds, "profiled_seconds": self.profiled_seconds}
        chunks = trace.as_json(self._root, self._modules, about)
        return files.write(path, chunks, trace.is_ours, overwrite)

    def summary(self) -> Table:
        """A line for each component, with prefill and decode apart."""
        lines = []
        for rows in _grouped(self.rows, _section):
            total = merged(rows)
            calls, backend = self.calls[_section(total)], self.backends.get(total.component, "-")
            # A pipeline may call a component's layers, and never the component.
            each = _ms(total.seconds / calls) if calls else "-"
            times = _ms(total.seconds), each, self._share(total)
            lines.append([_label(total), backend, str(calls), *times, *_work(total)])
        header = "component", "backend", "calls", "ms", "ms a call", "share", "GFLOP", "GFLOP/s"
        return Table(header, lines, _NUMBERS, notes=[*self._overhead_notes(), *self.notes])

    def table(self, by: str = "operator", top: int | None = _TOP) -> Table:
        """Each component's `top` slowest operators, kept apart by "module" or "shape" if asked."""
        if by not in _GROUPINGS:
            raise AccelError(f"Cannot group by {by!r}. Choose one of: {', '.join(_GROUPINGS)}.")
        if top is not None and (type(top) is not int or top < 1):
            raise AccelError(f"top must be a whole number of at least 1, or None, not {top!r}.")

        def key(row: Row) -> Hashable:
            return row.operator, row.schedule, row.arithmetic, _GROUPINGS[by](row)

        lines = []
        for section in _grouped(self.rows, _section):
            groups = _grouped(section, key)
            shown = groups
            if top is not None:
                least = _LEAST_SHARE * self.row_seconds
                shown = [rows for rows in groups[:top] if merged(rows).seconds >= least]
                shown = groups if len(groups) == len(shown) + 1 else shown
            lines += [self._line(rows) for rows in shown]
            if rest := groups[len(shown) :]:
                total = merged(row for rows in rest for row in rows)
                lines.append(self._line([total], f"({len(rest)} more)"))
        header = ["component", "operator", "self ms", "share", "calls", "GFLOP", "GFLOP/s"]
        header += ["of peak", "module", *["shapes"] * (by == "shape"), "schedule"]
        cells = [[line.get(name) or "-" for name in header] for line in lines]
        return Table(header, cells, _NUMBERS, notes=self._peak_notes())

    def __repr__(self) -> str:
        return f"{self.summary()!r}\n\n{self.table()!r}"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_() + self.table()._repr_html_()

    def _line(self, rows: Sequence[Row], name: str | None = None) -> dict[str, str]:
        """With a `name`, the rows have nothing in common but their component."""
        total = merged(rows)
        work, rate = _work(total)
        line = {"component": _label(total), "operator": name or total.operator, "GFLOP": work}
        line |= {"self ms": _ms(total.seconds), "share": self._share(total)}
        line |= {"calls": str(total.calls or "")}
        if name:
            return line
        share = self.share_of_peak(total)
        line |= {"GFLOP/s": rate, "of peak": f"{share:.0%} {total.arithmetic}" if share else ""}
        return line | {
            "module": _slowest_module(rows),
            "shapes": total.shapes,
            "schedule": total.schedule,
        }

    def _share(self, row: Row) -> str:
        return f"{row.seconds / (self.row_seconds or 1):.1%}"

    def _overhead_notes(self) -> list[str]:
        ratio = self.row_seconds / self.seconds
        left = min(self.row_seconds - self.seconds, self.overhead_seconds)
        fate = "which is not counted in them"
        if left > _NEGLIGIBLE * self.seconds:
            fate = f"of which {_ms(left)} ms is still in them"
        lines = [
            f"The call takes {_ms(self.seconds)} ms. The rows add up to "
            f"{_ms(self.row_seconds)} ms ({ratio:.0%}).",
            f"The profiler added {_ms(self.overhead_seconds)} ms "
            f"({self.overhead_seconds / self.seconds:.0%}), {fate}.",
        ]
        if abs(ratio - 1) > _AGREEMENT:
            lines.append("They disagree, so the machine is busy or the call too short to resolve.")
        return lines

    def _peak_notes(self) -> list[str]:
        peaks = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in self.peaks.items())
        lines = [f"Peak GFLOP/s, measured on a large matrix product: {peaks}."] if peaks else []
        if any(row.executed_flops != row.flops for row in self.rows):
            lines.append(
                'Winograd skips multiplications: "of peak" counts only those that it does.'
            )
        return lines


def _grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> list[list[Row]]:
    """The group with the most time first."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return sorted(groups.values(), key=lambda group: -sum(row.seconds for row in group))


def _section(row: Row) -> tuple[str, str]:
    return row.component, row.phase


def _label(row: Row) -> str:
    return row.phase or row.component


def _slowest_module(rows: Iterable[Row]) -> str:
    seconds: Counter[str] = Counter()
    for row in rows:
        if row.module:
            seconds[row.module] += row.seconds  # type: ignore[assignment]
    others = f" +{len(seconds) - 1}" if len(seconds) > 1 else ""
    return seconds.most_common(1)[0][0] + others if seconds else ""


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{3 if seconds < 1e-4 else 2}f}"


def _work(row: Row) -> tuple[str, str]:
    if not (row.flops and row.seconds):
        return "-", "-"
    work = row.flops / 1e9
    return f"{work:,.2f}" if work >= 0.01 else "<0.01", f"{work / row.seconds:,.1f}"
