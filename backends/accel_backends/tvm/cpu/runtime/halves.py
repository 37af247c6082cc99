"""Computes one half of a batch and copies it, where a step's operands have equal halves."""

from collections.abc import Callable

import torch

from ...runtime.plan import Plan
from .places import Places
from .templates import Templates


def halving(
    plan: Plan, number: int, places: Places, templates: Templates, call: Callable[[], None]
) -> Callable[[], None]:
    """`call` takes the step with this number, and no other."""
    step = plan.steps[number]
    # The first axis of packed weights is not the batch.
    recipes = ((view, plan.buffers[view.buffer].recipe) for view in step.args)
    operands = [x for x, made in recipes if x.steps[0] and not (made and made[-1].op == "pack")]

    def run() -> None:
        if not all(_has_equal_halves(places.tensor(view)) for view in operands):
            call()
            return
        with templates.first_half(number):
            call()
        first, second = places.tensor(step.out).chunk(2)
        second.copy_(first)

    return run


def _has_equal_halves(tensor: torch.Tensor) -> bool:
    """Bit for bit."""
    return torch.equal(*tensor.view(torch.int32).chunk(2))
