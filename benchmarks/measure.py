"""How the sections call `accel.benchmark` and `accel.compile`."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

import accel
from accel.dispatch import check
from accel.protocol import Precision
from benchmarks.models import Load
from benchmarks.plan import Plan
from benchmarks.summary import FAILURES, Figure, or_failure

Contenders = Sequence[str | Mapping[str, Any]]
PRECISIONS: dict[str, Precision] = {
    "accel": "auto",
    "accel-mixed": "mixed",
    "accel-int8": "int8",
    "accel-fp32": "fp32",
}
# Each contender with int8, and those that keep to the same error.
_PEERS = (("accel-mixed", "accel"), ("accel-mixed", "openvino"), ("accel-int8", "openvino-int8"))
_TIMEOUT = 24 * 3600  # Eager takes hours for a picture of 999 steps.


def compare(
    plan: Plan, section: str, workloads: Mapping[str, Load], rivals: Contenders, **arguments: Any
) -> Iterator[Figure]:
    """Yield tables of time, speed-up, error and memory, with a column for each workload."""

    def one(title: str) -> Iterator[Figure]:
        results = yield from benchmark(plan, section, title, workloads[title], rivals, **arguments)
        if section == "compare":
            chart = _file_name("times", "" if title.endswith("picture") else title)
            results.save(plan.out / f"{chart}.svg", overwrite=True)
        yield from _figures(results, title, "" if section == "compare" else f"{section}: ")

    for title in workloads:
        yield from or_failure(f"{section}, {title}", one(title))


def benchmark(
    plan: Plan, section: str, title: str, load: Load, rivals: Contenders, **arguments: Any
) -> Generator[Figure, None, accel.Benchmark]:
    """Save the results, yield their failures and notes, and return them without the failed rows.

    accel is strict, so that no figure hides an eager fallback.
    """
    model, example = load()
    defaults: dict[str, Any] = dict(example=example, vary=next_step, repeats=plan.repeats)
    defaults |= dict(reload=lambda: load()[0], strict=True, timeout=_TIMEOUT, work_dir=plan.store)
    results = accel.benchmark(model, rivals, **defaults | arguments)
    results = replace(results, model=title or results.model)
    results.save(plan.out / f"{_file_name(section, title)}.json", overwrite=True)
    for row in results.rows:
        if row.note:
            case = row.case if len(results.cases) > 1 else ""
            label = ", ".join(filter(None, [section, title, case, row.contender]))
            yield Figure("Notes" if row.time else FAILURES, label, "cause", row.note, "text")
    return replace(results, rows=[row for row in results.rows if row.time])


def _figures(results: accel.Benchmark, column: str, prefix: str) -> Iterator[Figure]:
    """A peer that ran at several precisions also gets a row for its fastest."""

    def figure(table: str, row: str, value: float | str, unit: str) -> Figure:
        return Figure(prefix + table, row, column, value, unit)

    rows = {row.contender: row for row in results.rows}
    if tried := [row for name, row in rows.items() if name.startswith("openvino:")]:
        rows["openvino"] = min(tried, key=median)
    times = {name: median(row) for name, row in rows.items() if "emulated" not in name}
    yield from (figure("Time", name, seconds, "s") for name, seconds in times.items())
    for ours_too, peer in _PEERS:
        if {ours_too, peer} <= times.keys():
            yield figure(
                "Speed-up with int8", f"{ours_too} over {peer}", times[peer] / times[ours_too], "x"
            )
    if own := times.pop("accel", None):
        for name, seconds in times.items():
            yield figure("accel's speed-up", f"over {name}", seconds / own, "x")
        if others := [
            seconds for name, seconds in times.items() if "accel" not in name and "int8" not in name
        ]:
            yield figure("accel's speed-up", "over the fastest peer", min(others) / own, "x")
    for name, row in rows.items():
        if row.relative_error is not None:
            yield figure("Error against eager fp32", name, row.relative_error, "relative L2")
        yield figure("Peak memory", name, peak_gib(row), "GiB")


def _file_name(*words: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", " ".join(words).lower()))


def next_step(example: Mapping[str, Any], number: int) -> dict[str, Any]:
    """As in a pipeline, the first input and the timestep change, and the text stays."""
    name, first = next(iter(example.items()))
    changed = {name: first.roll(number, -1)} if torch.is_tensor(first) else {}
    if (timestep := example.get("timestep")) is not None:
        changed["timestep"] = (timestep * (1 - number % 16 / 32)).to(timestep.dtype)
    return changed


def ours(plan: Plan, name: str = "accel", **more: Any) -> dict[str, Any]:
    """accel as a contender."""
    precision = PRECISIONS.get(name, "auto")
    return dict(name=name, backend=plan.backend, target=plan.target, precision=precision) | more


def compiled(plan: Plan, model: Any, precision: Precision = "auto") -> Any:
    """The model, compiled in this process, for what is not a comparison of times."""
    return accel.compile(
        model, plan.backend, plan.target, precision=precision, work_dir=plan.store, strict=True
    )


def total(model: Any, field: str) -> float:
    """Sum a field of the report over the components."""
    return sum(getattr(record, field) for record in accel.report(model).values())


def median(timed: Any) -> float:
    """Of a row or a part that did not fail."""
    return timed.time.median


def peak_gib(row: Any) -> float:
    return max(row.startup_peak_bytes, row.peak_bytes) / 2**30


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    return check.relative_error([result], [reference])
