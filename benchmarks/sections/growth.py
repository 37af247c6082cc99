"""How accel's time and memory follow the size of the picture."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel.support.timing import timed
from benchmarks.measure import benchmark, compiled, median, ours, peak_gib
from benchmarks.models import sd15
from benchmarks.plan import Plan
from benchmarks.summary import Figure

_GROWTH = "Growth of a decode"
_IMPOSSIBLE_SIDE = 16384


def measure(plan: Plan) -> Iterator[Figure]:
    pipe, (width, height) = sd15.pipeline(plan), plan.size
    sizes = [(width * multiple, height * multiple) for multiple in (1, 2, 3)]
    calls = {"{}x{}".format(*size): dict(z=sd15.latents(pipe, size)) for size in sizes}
    load, cases = partial(sd15.decode, plan), dict(example=[*calls.values()], labels=[*calls])
    results = yield from benchmark(plan, "growth", "", load, [ours(plan)], **cases)
    with torch.device("meta"):
        weightless = type(pipe.vae).from_config(pipe.vae.config)
    for row in (row for row in results.rows if row.contender == "accel"):
        with FlopCounterMode(display=False) as counter:
            weightless.decode(calls[row.case]["z"].to("meta"))
        seconds = median(row)
        yield Figure(_GROWTH, row.case, "time", seconds, "s")
        yield Figure(_GROWTH, row.case, "a TFLOP", seconds / counter.get_total_flops() * 1e12, "s")
        yield Figure(_GROWTH, row.case, "peak memory", peak_gib(row), "GiB")
    if not plan.tiny:
        latents = sd15.latents(pipe, (_IMPOSSIBLE_SIDE, _IMPOSSIBLE_SIDE))
        refusal, seconds = timed(partial(_refusal, compiled(plan, pipe).vae, latents))
        size = f"{_IMPOSSIBLE_SIDE}x{_IMPOSSIBLE_SIDE}"
        yield Figure("A size that cannot fit", size, "time", seconds, "s")
        yield Figure("A size that cannot fit", size, "message", refusal, "text")


def _refusal(vae: Any, latents: torch.Tensor) -> str:
    try:
        vae.decode(latents)
    except accel.AccelError as error:
        return str(error)
    raise RuntimeError("a decode that cannot fit was not refused")
