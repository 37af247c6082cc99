"""What accel adds to a call: of a tiny module, and of a language model, for each token."""

from __future__ import annotations

import copy
import functools
import statistics
import timeit
from collections.abc import Iterator

import torch
from torch import nn

import accel
from accel.support.timing import timed
from benchmarks.contenders import ours
from benchmarks.figures import Figure
from benchmarks.plan import Plan

TABLE = "Overhead"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROUNDS, _CALLS, _TOKENS = 50, 100, 32


def measure(plan: Plan) -> Iterator[Figure]:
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
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    ours.compile_model(model, plan)
    token, cache = torch.tensor([[1]]), None
    calls, guards = [], []
    for _ in range(_TOKENS):
        earlier = ours.total(model, "guard_seconds")
        output, seconds = timed(functools.partial(model, token, cache=cache))
        cache = output.cache
        calls.append(seconds)
        guards.append(ours.total(model, "guard_seconds") - earlier)
    yield Figure(TABLE, "SmolLM2-135M, one token", "call", statistics.median(calls), "s")
    yield Figure(TABLE, "SmolLM2-135M, one token", "guard", statistics.median(guards), "s")
