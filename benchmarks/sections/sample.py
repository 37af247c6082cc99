"""Other models at other sizes: each contender on each case of a seeded sample."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves

import accel
from accel.check import relative_error
from accel.machine import has_bf16
from accel.timing import timed
from benchmarks import other_models
from benchmarks.cases import Case
from benchmarks.contenders import ours
from benchmarks.contenders.bf16 import BF16_LABEL, cast
from benchmarks.contenders.peers import PEERS
from benchmarks.contenders.swap import swap
from benchmarks.figures import SAMPLE_TIME, Figure
from benchmarks.measure import best_seconds, peak_gib
from benchmarks.plan import Plan

_ERROR = "Sample: error against eager fp32"


def prepare(plan: Plan, case: Case) -> Iterator[Figure]:
    """Save the seeded weights, outside any contender's memory."""
    other_models.load(plan, case)
    yield from ()


def measure(plan: Plan, case: Case, contender: str) -> Iterator[Figure]:
    model, call = other_models.load(plan, case)
    row = str(case)

    def run() -> list[torch.Tensor]:
        return tree_leaves(model(**call))

    if contender == "accel":
        if case.model in other_models.IN_BF16:
            model, call = model.bfloat16(), cast(call, torch.bfloat16)
        ours.compile_model(model, plan)
    else:
        reference = run() if contender == "eager-bf16" else None
        if contender in PEERS:
            swap(model, PEERS[contender])
        if reference:
            yield Figure(_ERROR, row, BF16_LABEL, relative_error(run(), reference), "relative L2")
            if not has_bf16():
                return
    yield Figure("Sample: first call", row, contender, timed(run)[1], "s")
    yield Figure(SAMPLE_TIME, row, contender, best_seconds(run, plan.repeats), "s")
    yield Figure("Sample: peak memory", row, contender, peak_gib(), "GiB")
    if contender == "accel":
        record = accel.report(model)["model"]
        if record.error is not None:
            yield Figure(_ERROR, row, contender, record.error, "relative L2")
        yield Figure(_ERROR, row, "accel's precision", str(record.precision), "text")
