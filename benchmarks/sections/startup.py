"""What a first picture adds to a steady one, and the whole fp32 pipeline's peak memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accel.support.timing import timed
from benchmarks import models
from benchmarks.contenders import ours
from benchmarks.figures import Figure
from benchmarks.measure import peak_gib
from benchmarks.plan import Plan
from benchmarks.workloads import FEW_STEPS, picture

_TABLE = f"First picture ({FEW_STEPS} steps)"


def cold(plan: Plan) -> Iterator[Figure]:
    ours.empty_store(plan)
    pipe, set_up = _compiled_pipeline(plan)
    yield from _first_and_steady(pipe, plan.size, "empty store", set_up)


def warm(plan: Plan) -> Iterator[Figure]:
    pipe, set_up = _compiled_pipeline(plan)
    yield from _first_and_steady(pipe, plan.size, "warm store, new process", set_up)
    # 520x776 after 512x512: its latents have odd sides, which no tile divides.
    width, height = plan.size[0] + 8, plan.size[1] // 16 * 24 + 8
    yield from _first_and_steady(pipe, (width, height), f"then at {width}x{height}")


def _compiled_pipeline(plan: Plan) -> tuple[Any, float]:
    pipe = models.stable_diffusion(plan)
    return pipe, timed(lambda: ours.compile_model(pipe, plan))[1]


def _first_and_steady(
    pipe: Any, size: tuple[int, int], row: str, set_up: float = 0.0
) -> Iterator[Figure]:
    earlier_builds = ours.total(pipe, "builds")
    first = set_up + timed(lambda: picture(pipe, size))[1]
    yield Figure(_TABLE, row, "first", first, "s")
    _, steady = timed(lambda: picture(pipe, size))
    yield Figure(_TABLE, row, "steady", steady, "s")
    yield Figure(_TABLE, row, "added", first - steady, "s")
    yield Figure(_TABLE, row, "builds", ours.total(pipe, "builds") - earlier_builds, "count")
    yield Figure(_TABLE, row, "peak memory", peak_gib(), "GiB")
