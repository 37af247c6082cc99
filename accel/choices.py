"""The user's arguments, checked and resolved for one component."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from accel import registry
from accel.errors import AccelError
from accel.protocol import Backend, Compiler, Precision, Settings
from accel.store import Store


@dataclass(frozen=True)
class Choices:
    name: str
    backend_name: str
    backend: Backend = field(compare=False)
    target: str | Mapping[str, Any] | None
    precision: Precision
    options: Mapping[str, Any]
    store: Store
    strict: bool

    def compiler(self, device: torch.device, precision: Precision) -> Compiler:
        settings = Settings(self.target, device, precision, self.options, self.store.tuning_dir)
        return self.backend.compiler(settings)


def choose(
    name: str,
    backend: str,
    device: torch.device,
    target: str | Mapping[str, Any] | None,
    precision: Precision,
    options: Mapping[str, Any] | None,
    store: Store,
    strict: bool = False,
) -> Choices:
    if precision not in get_args(Precision):
        known = ", ".join(get_args(Precision))
        raise AccelError(f"Unknown precision {precision!r}. Choose one of: {known}.")
    if not isinstance(options, Mapping | None):
        raise AccelError(f"options must be a dict of the backend's settings, not {options!r}.")
    chosen = registry.choose(backend, device)
    return Choices(name, *chosen, target, precision, dict(options or {}), store, strict)
