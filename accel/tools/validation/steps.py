"""Whether a pipeline's scheduler can take a number of steps.

Its configuration does not say. With an offset, DDIM fails on as many steps as it was trained with.
"""

from __future__ import annotations

import bisect
import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from accel.errors import AccelError
from accel.model import calling

_STEPS = "num_inference_steps"
_OTHER_SCHEDULES = {"timesteps", "sigmas", "original_inference_steps", "denoising_end"}
# A scheduler that fails on so few needs arguments that only its pipeline knows.
_FEW = 10
# Ten times as many as any model is trained with.
_MOST = 10_000


def require_steps(pipe: Any, example: Mapping[str, Any], most: int | None) -> None:
    steps, scheduler = example.get(_STEPS), getattr(pipe, "scheduler", None)
    if not isinstance(steps, int) or scheduler is None:
        return
    most = min(most or _MOST, steps)
    can_be_tried = most > _FEW and _takes_all(pipe, example) and _works(scheduler, _FEW)
    if can_be_tried and not _works(scheduler, most):
        counts = range(_FEW, most)
        most = counts[bisect.bisect(counts, False, key=lambda n: not _works(scheduler, n)) - 1]
    if steps > most:
        raise AccelError(
            f"{type(pipe).__name__} with {type(scheduler).__name__} takes at most {most} steps, "
            f"not {steps}. Use fewer."
        )


def _takes_all(pipe: Any, example: Mapping[str, Any]) -> bool:
    """Whether the pipeline takes every step of the scheduler's own schedule."""
    return _OTHER_SCHEDULES.isdisjoint(example) and not calling.accepts(pipe, "strength")


def _works(scheduler: Any, steps: int) -> bool:
    scheduler, sample = copy.deepcopy(scheduler), torch.ones(1, 1, 1, 1)
    try:
        with calling.same_random_streams(), warnings.catch_warnings(action="ignore"):
            scheduler.set_timesteps(steps)
            for timestep in scheduler.timesteps:
                scheduler.step(scheduler.scale_model_input(sample, timestep), timestep, sample)
    except Exception:
        return False
    return True
