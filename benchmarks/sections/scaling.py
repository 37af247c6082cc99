"""How accel's time and memory follow the threads, and the size of the picture."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel.support.timing import reset_peak, timed
from benchmarks import models, workloads
from benchmarks.contenders import ours
from benchmarks.figures import Figure
from benchmarks.measure import best_seconds, peak_gib
from benchmarks.plan import Plan

_GROWTH = "Growth of a decode"
_MULTIPLES = (1, 2, 3)
_IMPOSSIBLE_SIDE = 16384


def threads(plan: Plan) -> Iterator[Figure]:
    pipe, most = models.stable_diffusion(plan), torch.get_num_threads()
    ours.compile_model(pipe, plan)
    for workload in workloads.selected(pipe, plan):
        if workload.is_picture:
            continue
        workload.run()
        times: dict[int, list[float]] = {1: [], most: []}
        for _ in range(plan.repeats):
            for count, each in times.items():
                torch.set_num_threads(count)
                each.append(best_seconds(workload.run, 1))
        for count, each in times.items():
            yield Figure("Threads", workload.title, f"on {count}", min(each), "s")
        yield Figure("Threads", workload.title, "speed-up", min(times[1]) / min(times[most]), "x")


def growth(plan: Plan) -> Iterator[Figure]:
    pipe = models.stable_diffusion(plan)
    vae, scale = pipe.vae, pipe.vae_scale_factor
    with torch.device("meta"):
        outline = type(vae).from_config(vae.config)
    ours.compile_model(pipe, plan)
    for multiple in _MULTIPLES:
        width, height = (side * multiple for side in plan.size)
        latents = workloads.noise(1, 4, height // scale, width // scale)
        row, decode = f"{width}x{height}", partial(vae.decode, latents)
        with FlopCounterMode(display=False) as counter:
            outline.decode(latents.to("meta"))
        reset_peak()
        yield Figure(_GROWTH, row, "first call", timed(decode)[1], "s")
        seconds = best_seconds(decode, plan.repeats)
        yield Figure(_GROWTH, row, "time", seconds, "s")
        yield Figure(_GROWTH, row, "a TFLOP", seconds / counter.get_total_flops() * 1e12, "s")
        yield Figure(_GROWTH, row, "peak memory", peak_gib(), "GiB")
    if not plan.tiny:
        latents = torch.zeros(1, 4, _IMPOSSIBLE_SIDE // scale, _IMPOSSIBLE_SIDE // scale)
        refusal, seconds = timed(partial(_refusal, vae, latents))
        row = f"{_IMPOSSIBLE_SIDE}x{_IMPOSSIBLE_SIDE}"
        yield Figure("A size that cannot fit", row, "time", seconds, "s")
        yield Figure("A size that cannot fit", row, "message", refusal, "text")


def _refusal(vae: torch.nn.Module, latents: torch.Tensor) -> str:
    try:
        vae.decode(latents)  # type: ignore[operator]
    except accel.AccelError as error:
        return str(error)
    raise RuntimeError("a decode that cannot fit was not refused")
