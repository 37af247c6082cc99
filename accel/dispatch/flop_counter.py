"""Counts the FLOPs that PyTorch computes between a component's regions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _pop_mode_temporarily,
    _push_mode,
)

from accel import flops
from accel.protocol import Item


class Shares(NamedTuple):
    """Of one call's FLOPs."""

    between: float  # Outside its regions.
    in_libraries: float  # Those, and what the regions' builds hand to PyTorch.


class FlopCounter(TorchDispatchMode):
    supports_higher_order_operators = True
    total = 0

    def __enter__(self) -> FlopCounter:
        """The base class also sets global flags, which overlapping threads would leave set."""
        _push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        _pop_mode()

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
