"""Work that must not count towards any contender's time or memory."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import models
from benchmarks.figures import Figure
from benchmarks.measure import remembered
from benchmarks.plan import Plan
from benchmarks.workloads import selected


def weights(plan: Plan) -> Iterator[Figure]:
    """Save the seeded pipeline, unless the work folder has it."""
    models.stable_diffusion(plan)
    yield from ()


def references(plan: Plan) -> Iterator[Figure]:
    """Compute the eager fp32 results that the work folder lacks."""
    for workload in selected(models.stable_diffusion(plan), plan):
        remembered(plan, workload.title, workload.run)
    yield from ()
