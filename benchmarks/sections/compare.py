"""Each contender on each workload: time, error against eager fp32, first call and peak memory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from accel.machine import has_bf16
from accel.support.timing import timed
from benchmarks import models
from benchmarks.contenders import ours
from benchmarks.contenders.peers import PEERS
from benchmarks.contenders.swap import swap
from benchmarks.figures import TIME, Figure, or_failure
from benchmarks.measure import best_seconds, peak_gib, relative_error, remembered
from benchmarks.plan import Plan
from benchmarks.workloads import PICTURE_PARTS, Workload, selected

_ERROR = "Error against eager fp32"
_FIRST = "First call, empty cache"


def measure(plan: Plan, contender: str) -> Iterator[Figure]:
    pipe = models.stable_diffusion(plan)
    chosen = selected(pipe, plan)
    if contender == "accel":
        ours.empty_store(plan)
    _, set_up = timed(lambda: _prepare(pipe, plan, contender, chosen))

    if contender == "accel-fp32" or (contender == "eager-bf16" and not has_bf16()):
        for workload in (each for each in chosen if not each.is_picture):
            label = f"{contender}, {workload.title}"
            yield from or_failure(label, _error_only(plan, contender, workload))
    else:
        figures = _timings(plan, contender, chosen, set_up)
        # int8 starts from the store that accel has left, so its first calls are not cold.
        yield from (each for each in figures if (contender, each.table) != ("accel-int8", _FIRST))
    if contender in ours.PRECISIONS:
        yield from ours.report_figures(pipe, f"Report of {contender}")


def _prepare(pipe: Any, plan: Plan, contender: str, chosen: list[Workload]) -> None:
    if contender in PEERS:
        for name in {name for workload in chosen for name in workload.components}:
            swap(attrgetter(name)(pipe), PEERS[contender])
    elif contender in ours.PRECISIONS:
        ours.compile_model(pipe, plan, ours.PRECISIONS[contender])


def _timings(plan: Plan, contender: str, chosen: list[Workload], set_up: float) -> Iterator[Figure]:
    added: dict[str, float] = {}
    # Inductor starts from an empty cache, as accel does.
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for workload in chosen:
            figures = _time_and_error(plan, contender, workload, added)
            yield from or_failure(f"{contender}, {workload.title}", figures)
    if set(PICTURE_PARTS) <= set(added):
        total = set_up + sum(added[name] for name in PICTURE_PARTS)
        yield Figure(_FIRST, contender, "added to a first picture", total, "s")
    yield Figure("Memory, with the fp32 pipeline loaded", contender, "peak", peak_gib(), "GiB")


def _time_and_error(
    plan: Plan, contender: str, workload: Workload, added: dict[str, float]
) -> Iterator[Figure]:
    result, seconds = timed(workload.run)
    if not workload.is_picture:
        yield Figure(_FIRST, contender, workload.title, seconds, "s")
        first, seconds = seconds, min(seconds, best_seconds(workload.run, plan.repeats))
        added[workload.components[0]] = first - seconds
    yield Figure(TIME, contender, workload.title, seconds, "s")
    if contender == "eager":
        remembered(plan, workload.title, lambda: result)
    else:
        yield _error(plan, contender, workload, result)


def _error_only(plan: Plan, contender: str, workload: Workload) -> Iterator[Figure]:
    if contender == "eager-bf16":
        result = remembered(plan, f"{workload.title} in bf16", workload.run)
        yield _error(plan, "eager-bf16 (emulated)", workload, result)
    else:
        yield _error(plan, contender, workload, workload.run())


def _error(plan: Plan, row: str, workload: Workload, result: Any) -> Figure:
    def missing() -> Any:
        raise FileNotFoundError("there is no eager reference; see the failure of `references`")

    error = relative_error(result, remembered(plan, workload.title, missing))
    return Figure(_ERROR, row, workload.title, error, "relative L2")
