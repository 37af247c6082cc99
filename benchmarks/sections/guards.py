"""The time spent on noticing changes before each component's call, as accel's report counts it."""

from __future__ import annotations

from collections.abc import Iterator

from accel.support.timing import timed
from benchmarks import models
from benchmarks.contenders import ours
from benchmarks.figures import Figure
from benchmarks.plan import Plan
from benchmarks.workloads import picture, workloads


def measure(plan: Plan) -> Iterator[Figure]:
    pipe = models.stable_diffusion(plan)
    ours.compile_model(pipe, plan)
    picture(pipe, plan.size, steps=1)
    every = workloads(pipe, plan.size, plan.steps)
    # The more steps a picture has, the nearer its share is to the UNet's.
    for workload in (every["unet"], every["picture"]):
        earlier = ours.total(pipe, "guard_seconds")
        _, seconds = timed(workload.run)
        guards = ours.total(pipe, "guard_seconds") - earlier
        yield Figure("Guards", workload.title, "time", guards, "s")
        yield Figure("Guards", workload.title, "share", guards / seconds, "share")
