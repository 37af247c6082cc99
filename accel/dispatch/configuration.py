"""The user's arguments, checked and resolved for one component."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import torch

from accel import registry
from accel.dispatch import packed_weights
from accel.errors import AccelError
from accel.protocol import Backend, Compiler, Precision, Settings
from accel.store import Store


@dataclass(frozen=True)
class Configuration:
    name: str
    backend_name: str
    is_automatic: bool
    target: str | Mapping[str, Any] | None
    precision: Precision
    options: Mapping[str, Any]
    store: Store
    strict: bool
    backend: Backend = field(compare=False)
    device: torch.device = field(compare=False)  # Where the component was at the time.
    _unused: list[Compiler] = field(compare=False)  # From `choose`, for `compiler` to reuse.
    region: str = ""  # A submodule's path within the component.
    shared: dict[str, Any] | None = field(default=None, compare=False)  # Among its regions.
    refusal: str | None = None  # Why every call runs eagerly, if no backend serves the device.

    @property
    def label(self) -> str:
        return f"{self.name}.{self.region}" if self.region else self.name

    @property
    def may_yield(self) -> bool:
        """Whether a build gives way to eager where that is faster."""
        return self.is_automatic and not self.strict

    def for_region(self, path: str, shared: dict[str, Any]) -> Configuration:
        return replace(self, region=path, shared=shared, _unused=[])

    def for_backend(self, name: str, backend: Backend, device: torch.device) -> Configuration:
        return replace(self, backend_name=name, backend=backend, device=device, _unused=[])

    def compiler(self, device: torch.device, precision: Precision) -> Compiler:
        """A compiler for the caller alone. It uses the tuning records from when it was made."""
        if self._unused and (device, precision) == (self.device, self.precision):
            return self._unused.pop()
        settings = _settings(self.name, self.store, self.target, device, precision, self.options)
        if self.shared is not None:
            settings = replace(settings, shared=self.shared)
        return self.backend.compiler(settings)


def _settings(
    name: str,
    store: Store,
    target: str | Mapping[str, Any] | None,
    device: torch.device,
    precision: Precision,
    options: Mapping[str, Any],
) -> Settings:
    stored = functools.partial(packed_weights.stored, store, name)
    return Settings(target, device, precision, options, store.tuning_dir, name, stored=stored)


def require_precision(precision: object) -> None:
    if precision not in get_args(Precision):
        known = ", ".join(get_args(Precision))
        raise AccelError(f"Unknown precision {precision!r}. Choose one of: {known}.")


def require_options(options: object) -> None:
    if not isinstance(options, Mapping | None):
        raise AccelError(f"options must be a dict of the backend's settings, not {options!r}.")


def choose(
    name: str,
    backend: str,
    device: torch.device,
    target: str | Mapping[str, Any] | None,
    precision: Precision,
    options: Mapping[str, Any] | None,
    store: Store,
    strict: bool = False,
) -> Configuration:
    require_precision(precision)
    require_options(options)
    settings = _settings(name, store, target, device, precision, dict(options or {}))
    refusal = None
    try:
        backend_name, chosen, compiler = registry.choose(backend, settings)
    except registry.NoBackendError as error:
        if strict or target is not None:
            raise
        refusal = f"n{str(error)[1:]}"  # A program written for another machine still runs here.
        backend_name, chosen, compiler = registry.choose(
            "eager", Settings(None, device, "auto", {})
        )
        precision, settings = "auto", replace(settings, options={})
    return Configuration(
        *(name, backend_name, backend == "auto", target, precision, settings.options),
        *(store, strict, chosen, device, [compiler]),
        refusal=refusal,
    )
