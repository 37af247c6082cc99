"""A benchmark's results as tables to read, and as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from accel.support.table import Table, cell
from accel.support.timing import Times, format_seconds
from accel.tools import files
from accel.tools.benchmarking.schema import Results, Row

END_TO_END = "end to end"
_TEXT_COLUMNS = ("case", "contender", "part", "backend", "status")
_LONGEST_LABEL = 60
_CSV_FIELDS = (
    *("build_seconds", "warmup_seconds", "builds", "eager_calls", "peak_bytes"),
    *("relative_error", "psnr", "token_agreement"),
)
_CSV_SPEED = ("calls", "median_seconds", "iqr_seconds", "runs", "speedup")
_CSV_HEADER = ("case", "contender", "part", "status", *_CSV_SPEED, *_CSV_FIELDS, "note")


def for_reading(results: Results) -> Iterator[Table]:
    several = len(results.cases) > 1

    def names(row: Row) -> dict[str, str]:
        return {"case": shortened(row.case) if several else "-", "contender": row.contender}

    remarks = [
        f"{row.contender}{f' on {shortened(row.case)}' if several else ''}: {row.note}"
        for row in results.rows
        if row.note
    ]
    lines = [names(row) | _whole(row) for row in results.rows]
    yield _table(lines, title(results), [*remarks, *results.notes])
    lines = [
        {**names(row), "part": name, "calls": str(part.calls)}
        | _speed(part.time, part.speedup)
        | {"backend": cell(part.backend), "check's error": cell(part.check_error, ".1e")}
        | {"status": "fell back" if part.eager_calls else "-"}
        for case in results.cases
        for name in part_names(results)
        for row in results.rows
        if row.case == case and (part := row.parts.get(name))
    ]
    if lines:
        yield _table(lines, "One call of each part, within the same runs", [])


def title(results: Results) -> str:
    machine = results.machine
    flushed = ", caches flushed" if results.method.flush_cache else ""
    hardware = machine.gpu or f"{machine.processor.partition(' (')[0]}, {machine.threads} threads"
    return f"{results.model} on {hardware}{flushed}"


def part_names(results: Results) -> list[str]:
    return list(dict.fromkeys(name for row in results.rows for name in row.parts))


def shortened(label: str) -> str:
    """Cut out the middle, since a label ends with its settings."""
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 3]}...{label[-half:]}"


def as_csv(results: Results) -> str:
    """A line for each row, followed by one for each of its parts. Times are in seconds."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_HEADER)
    writer.writeheader()
    for row in results.rows:
        parts: list[tuple[str, Any]] = [(END_TO_END, row), *row.parts.items()]
        for name, each in parts:
            line: dict[str, Any] = {"case": row.case, "contender": row.contender, "part": name}
            line |= {key: getattr(each, key, None) for key in ("status", *_CSV_FIELDS, "note")}
            if time := each.time:
                figures = getattr(each, "calls", 1), time.median, time.iqr, len(time.samples)
                line |= dict(zip(_CSV_SPEED, [*figures, each.speedup], strict=True))
            writer.writerow({key: _escape_formula(value) for key, value in line.items()})
    return text.getvalue()


def is_csv(file: Path) -> bool:
    """Whether it is what `as_csv` gave, with no column or remark added."""
    if not files.head(file).startswith(",".join(_CSV_HEADER).encode()):
        return False
    with file.open(encoding="utf-8", newline="") as source:
        header, *lines = map(tuple, csv.reader(source))
    return header == _CSV_HEADER and all(len(x) == len(header) and x[1] and x[2] for x in lines)


def _escape_formula(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _whole(row: Row) -> dict[str, str]:
    return _speed(row.time, row.speedup) | {
        "runs": cell(row.time and len(row.time.samples)),
        "build": format_seconds(row.build_seconds),
        "builds": cell(None if row.build_seconds is None else row.builds),
        "warm-up": format_seconds(row.warmup_seconds),
        "peak memory": "-" if row.peak_bytes is None else f"{row.peak_bytes / 2**30:.2f} GiB",
        "error": cell(row.relative_error, ".1e"),
        "PSNR": "-" if row.psnr is None else f"{row.psnr:.1f} dB",
        "same tokens": cell(row.token_agreement, ".1%"),
        "status": row.status,
    }


def _speed(time: Times | None, speedup: float | None) -> dict[str, str]:
    return {
        "median": format_seconds(time.median if time else None),
        "IQR": format_seconds(time.iqr if time and time.samples[1:] else None),
        "speed-up": "-" if speedup is None else f"{speedup:.2f}x",
    }


def _table(lines: list[dict[str, str]], title: str, notes: Sequence[str]) -> Table:
    """Leave out the columns that have nothing to say."""
    header = [name for name in next(iter(lines), {}) if any(line[name] != "-" for line in lines)]
    numbers = [name for name in header if name not in _TEXT_COLUMNS]
    return Table(header, [[line[name] for name in header] for line in lines], numbers, title, notes)
