"""accel with default settings, and strict, so that no figure hides an eager fallback."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import accel
from accel.protocol import Precision
from accel.store import Store
from benchmarks.figures import Figure
from benchmarks.plan import Plan

PRECISIONS: dict[str, Precision] = {"accel": "auto", "accel-fp32": "fp32", "accel-int8": "int8"}


def compile_model(model: Any, plan: Plan, precision: Precision = "auto") -> None:
    accel.compile(
        model, plan.backend, plan.target, precision=precision, work_dir=plan.store, strict=True
    )


def empty_store(plan: Plan) -> None:
    Store(plan.store).prune(0)


def total(model: Any, field: str) -> float:
    """Sum a field of the report over the components."""
    return sum(getattr(record, field) for record in accel.report(model).values())


def report_figures(model: Any, table: str) -> Iterator[Figure]:
    for name, record in accel.report(model).items():
        if record.compiled_calls or record.eager_calls:
            yield Figure(table, name, "precision", record.precision, "text")
            yield Figure(table, name, "builds", record.builds, "count")
            yield Figure(table, name, "eager_calls", record.eager_calls, "count")
        if record.library_share is not None:
            yield Figure(table, name, "library_share", record.library_share, "share")
