"""What a PEFT LoRA costs: on the picture after it is loaded or switched, and on every step."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft import LoraConfig

from accel.model import calling
from accel.support.timing import timed
from benchmarks.measure import compare, compiled, ours, relative_error, total
from benchmarks.models import sd15
from benchmarks.plan import Plan
from benchmarks.summary import Figure

_RANK = 16
_CHANGE = f"Next picture ({sd15.FEW_STEPS} steps)"


def measure(plan: Plan) -> Iterator[Figure]:
    rivals = [ours(plan), ours(plan, "accel with a LoRA", prepare=partial(_add_lora, seed=0))]
    figures = compare(plan, "lora", {"UNet step": partial(sd15.unet, plan)}, rivals)
    yield from (each for each in figures if "Error" not in each.table)  # Eager has no LoRA.

    pipe = compiled(plan, sd15.pipeline(plan))
    picture = partial(calling.run, pipe, sd15.picture_call(plan.size))
    picture()
    previous, steady = timed(picture)
    for seed, name in enumerate(["after loading a LoRA", "after switching to another"]):
        pipe.unload_lora_weights()
        _add_lora(pipe.unet, seed)
        earlier_builds = total(pipe, "builds")
        result, seconds = timed(picture)
        yield Figure(_CHANGE, name, "added to a plain one", seconds - steady, "s")
        yield Figure(_CHANGE, name, "builds", total(pipe, "builds") - earlier_builds, "count")
        # A stale LoRA would be fast too, so show that the picture changed.
        yield Figure(_CHANGE, name, "change", relative_error(result[0], previous[0]), "relative L2")
        previous = result


def _add_lora(unet: Any, seed: int) -> None:
    torch.manual_seed(seed)
    layers = ["to_q", "to_k", "to_v", "to_out.0"]
    config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=layers, init_lora_weights=False)
    unet.add_adapter(config, adapter_name=f"style_{seed}")
