"""Only code that `torch.compile` traces imports this, since importing Dynamo takes a second."""

from __future__ import annotations

import torch

from accel.model import swap


@torch.compiler.assume_constant_result
def note(key: str) -> bool:
    """Dynamo runs this as it traces, and leaves it out of its graph."""
    if (interceptor := swap.interceptors.get(key)) and not interceptor.was_traced:
        interceptor.was_traced = True
        interceptor.count_eager()
    if interceptor:
        interceptor.equip()  # After `module.compile()`, this counts the later calls.
    return True
