"""What a PEFT LoRA costs: on the picture after it is loaded or switched, and on every step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig

from accel.support.timing import timed
from benchmarks import models
from benchmarks.contenders import ours
from benchmarks.figures import Figure
from benchmarks.measure import best_seconds, peak_gib, relative_error
from benchmarks.plan import Plan
from benchmarks.workloads import FEW_STEPS, picture, workloads

_RANK = 16
_STEP = f"UNet step and a rank-{_RANK} LoRA"
_CHANGE = f"Next picture ({FEW_STEPS} steps)"


def measure(plan: Plan) -> Iterator[Figure]:
    pipe = models.stable_diffusion(plan)
    ours.compile_model(pipe, plan)
    step = workloads(pipe, plan.size, plan.steps)["unet"].run
    previous = picture(pipe, plan.size)
    _, steady = timed(lambda: picture(pipe, plan.size))
    plain_step = best_seconds(step, plan.repeats)
    yield Figure(_STEP, "accel", "without", plain_step, "s")

    for seed, row in enumerate(["after loading a LoRA", "after switching to another"]):
        _replace_lora(pipe, seed)
        earlier_builds = ours.total(pipe, "builds")
        result, seconds = timed(lambda: picture(pipe, plan.size))
        yield Figure(_CHANGE, row, "added to a plain one", seconds - steady, "s")
        yield Figure(_CHANGE, row, "builds", ours.total(pipe, "builds") - earlier_builds, "count")
        # A stale LoRA would be fast too, so show that the picture moved.
        yield Figure(_CHANGE, row, "change", relative_error(result, previous), "relative L2")
        yield Figure(_CHANGE, row, "peak memory", peak_gib(), "GiB")
        previous = result

    lora_step = best_seconds(step, plan.repeats)
    yield Figure(_STEP, "accel", "with", lora_step, "s")
    yield Figure(_STEP, "accel", "ratio", lora_step / plain_step, "x")


def _replace_lora(pipe: Any, seed: int) -> None:
    pipe.unload_lora_weights()
    torch.manual_seed(seed)
    attention = ["to_q", "to_k", "to_v", "to_out.0"]
    config = LoraConfig(
        r=_RANK, lora_alpha=_RANK, target_modules=attention, init_lora_weights=False
    )
    pipe.unet.add_adapter(config, adapter_name=f"style_{seed}")
