"""What accel adds to a call. Microseconds count here, so all is timed in this process."""

from __future__ import annotations

import copy
import functools
import statistics
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import accel
from accel.model import calling
from accel.support.timing import timed
from benchmarks.measure import compiled, total
from benchmarks.models import sd15, trained
from benchmarks.plan import Plan
from benchmarks.summary import Figure

TABLE = "Overhead"
_ROUNDS, _CALLS, _TOKENS = 50, 100, 32


def guards(plan: Plan) -> Iterator[Figure]:
    """The time spent on noticing changes, as accel's report counts it."""
    pipe = compiled(plan, sd15.pipeline(plan))
    calling.run(pipe, sd15.picture_call(plan.size, steps=1))
    for name, record in accel.report(pipe).items():
        if record.library_share is not None:
            yield Figure("Report of accel", name, "precision", record.precision, "text")
            yield Figure("Report of accel", name, "library_share", record.library_share, "share")
    step = functools.partial(pipe.unet, **sd15.unet_call(pipe, plan.size))
    step()
    picture = functools.partial(calling.run, pipe, sd15.picture_call(plan.size, plan.steps))
    for title, call in {"UNet step": step, f"{plan.steps}-step picture": picture}.items():
        _, seconds, in_guards = _timed(pipe, call)
        yield Figure("Guards", title, "time", in_guards, "s")
        yield Figure("Guards", title, "share", in_guards / seconds, "share")


def calls(plan: Plan) -> Iterator[Figure]:
    yield from _tiny_module(plan)
    if not plan.tiny:
        yield from _language_model(plan)


def _tiny_module(plan: Plan) -> Iterator[Figure]:
    plain = nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 48)).eval()
    models = {"PyTorch": plain} | {
        backend: accel.compile(copy.deepcopy(plain), backend, work_dir=plan.store, strict=True)
        for backend in ("eager", plan.backend)
    }
    rows = torch.randn(4, 48)
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(_ROUNDS):  # In turns, so that a busy moment slows them all.
        for name, model in models.items():
            times[name] += timeit.repeat(functools.partial(model, rows), number=1, repeat=_CALLS)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, seconds in medians.items():
        row = f"Two-layer MLP on 4 rows, {name if name == 'PyTorch' else f'{name} backend'}"
        yield Figure(TABLE, row, "call", seconds, "s")
        yield Figure(TABLE, row, "added", seconds - medians["PyTorch"], "s")


def _language_model(plan: Plan) -> Iterator[Figure]:
    """Each token streams the weights through the processor's caches, so the guard runs cold."""
    model = compiled(plan, trained.language_model(plan, torch.float32)[0])
    token, cache, times = torch.tensor([[1]]), None, []
    for _ in range(_TOKENS):
        output, *seconds = _timed(model, functools.partial(model, token, cache=cache))
        cache = output.cache
        times.append(seconds)
    for column, each in zip(("call", "guard"), zip(*times, strict=True), strict=True):
        yield Figure(TABLE, "SmolLM2-135M, one token", column, statistics.median(each), "s")


def _timed(model: Any, call: Callable[[], Any]) -> tuple[Any, float, float]:
    """Return the result, the call's seconds, and the guards' part of them."""
    earlier = total(model, "guard_seconds")
    return *timed(call), total(model, "guard_seconds") - earlier
