"""Puts a peer's version of a module in place of its `forward`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

Forward = Callable[..., Any]


def swap(module: torch.nn.Module, convert: Callable[[torch.nn.Module], Forward]) -> None:
    """Convert the module on its first call, so that the first call's time includes all set-up."""
    original = copy.copy(module)

    def first_call(*args: Any, **kwargs: Any) -> Any:
        module.forward = convert(original)
        return module.forward(*args, **kwargs)

    module.forward = first_call
