"""Other models at other sizes: each contender on each case of a seeded sample."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import accel
from accel.machine import has_bf16
from benchmarks import other_models
from benchmarks.cases import Case
from benchmarks.contenders import ours
from benchmarks.contenders.bf16 import BF16_LABEL, cast
from benchmarks.contenders.peers import PEERS
from benchmarks.contenders.swap import swap
from benchmarks.figures import SAMPLE_TIME, Figure
from benchmarks.measure import best_seconds, peak_gib, relative_error, remembered
from benchmarks.plan import Plan

_ERROR = "Sample: error against eager fp32"


def prepare(plan: Plan, case: Case) -> Iterator[Figure]:
    """Save the seeded weights and eager's result, outside any contender's memory."""
    remembered(plan, str(case), partial(_result, *other_models.load(plan, case)))
    yield from ()


def measure(plan: Plan, case: Case, contender: str) -> Iterator[Figure]:
    model, call = other_models.load(plan, case)
    row, reference = str(case), remembered(plan, str(case), partial(_result, model, call))
    if contender == "accel":
        if case.model in other_models.IN_BF16:
            model, call = model.bfloat16(), cast(call, torch.bfloat16)
        ours.compile_model(model, plan)
    elif contender in PEERS:
        swap(model, PEERS[contender])
    first = _result(model, call)  # Eager needs warming up too, to page in its weights.
    if contender != "eager":
        label = BF16_LABEL if contender == "eager-bf16" else contender
        yield Figure(_ERROR, row, label, relative_error(first, reference), "relative L2")
    if contender == "accel":
        precision = accel.report(model)["model"].precision
        yield Figure(_ERROR, row, "accel's precision", str(precision), "text")
    if contender != "eager-bf16" or has_bf16():
        seconds = best_seconds(partial(model, **call), plan.repeats)
        yield Figure(SAMPLE_TIME, row, contender, seconds, "s")
        yield Figure("Sample: peak memory", row, contender, peak_gib(), "GiB")


def _result(model: torch.nn.Module, call: dict[str, Any]) -> torch.Tensor:
    return torch.cat([tensor.float().flatten() for tensor in tree_leaves(model(**call))])
