"""Counts the FLOPs that PyTorch computes between a component's regions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from accel import flops
from accel.protocol import Item


class FlopCounter(TorchDispatchMode):
    supports_higher_order_operators = True
    total = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or `torch.compile` would leave a layer that the user has given it uncompiled."""
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A count must never fail the user's call, whatever kind of tensor or operator it has.
        with contextlib.suppress(Exception):
            if flops.may_multiply(operator):
                self.total += flops.of_call(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})


def uncounted(function: Callable[..., Item], *arguments: Any) -> Item:
    """Call it with any counter set aside, since no call is compiled under a torch mode."""
    if torch._C._len_torch_dispatch_stack() and type(_get_current_dispatch_mode()) is FlopCounter:
        with _pop_mode_temporarily():
            return function(*arguments)
    return function(*arguments)
