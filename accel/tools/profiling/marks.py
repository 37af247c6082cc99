"""Marking each call of a module, so that the operators within it can be placed.

Hooks would change what is measured: a compiled component with one runs in regions, and PyTorch's
transformer layers leave their fast path. So marks intercept `forward`, as `compile` does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C._profiler import _RecordFunctionFast

from accel.model import swap
from accel.model.components import find_components, is_generation, is_pipeline

Layers = Iterator[tuple[nn.Module, str]]
_PREFIX = "accel.place "


class Place(NamedTuple):
    """`module` is a path within the component, and empty for the component itself."""

    component: str
    module: str = ""
    phase: str = ""

    @property
    def label(self) -> str:
        return self.module or f"{self.component} {self.phase}".rstrip()


@dataclass
class _Marker:
    """A handler that marks each call, and passes it on to the module's `earlier` handler."""

    name: Callable[[Mapping[str, Any]], str]
    earlier: swap.Handler | None

    def for_copy(self, module: nn.Module) -> swap.Handler | None:
        return self.earlier and self.earlier.for_copy(module)

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        with _RecordFunctionFast(self.name(kwargs)):
            if self.earlier:
                return self.earlier(original, args, kwargs)
            return original(*args, **kwargs)


class Marks:
    """`places` says what the name of each mark stands for.

    A guard takes a new snapshot when a mark comes or goes, which must not happen in a timed run. So
    what accel has compiled is marked once for all runs, and the rest for each profiled one.
    """

    def __init__(self, model: Any, example: Mapping[str, Any]) -> None:
        self.places: dict[str, Place] = {}
        self._components = find_components(model)
        self._generates, self._has_begun = is_generation(model, example), False
        outside = "pipeline" if is_pipeline(model) else "generate" if self._generates else "model"
        self.whole = self._name(Place(outside))
        self._compiled: dict[nn.Module, swap.Handler] = {}
        self._plain: dict[nn.Module, swap.Handler] = {}
        for name, component in self._components.items():
            for module, marker in self._markers(name, _layers(component, "")).items():
                (self._compiled if swap.handler_of(module) else self._plain)[module] = marker

    def on_compiled(self) -> AbstractContextManager[None]:
        return swap.intercepting(self._compiled, keep=False)

    def within(self, names: Iterable[str]) -> AbstractContextManager[None]:
        """Mark the layers of compiled components that run eagerly or in regions."""
        markers: dict[nn.Module, swap.Handler] = {}
        for name in names:
            markers |= self._markers(name, _below(self._components[name], ""))
        return swap.intercepting(markers, keep=False)

    def for_one_run(self) -> AbstractContextManager[None]:
        self._has_begun = False
        return swap.intercepting(self._plain, keep=False)

    def _markers(self, component: str, layers: Layers) -> dict[nn.Module, swap.Handler]:
        return {
            module: _Marker(self._namer(Place(component, path)), swap.handler_of(module))
            for module, path in layers
        }

    def _namer(self, place: Place) -> Callable[[Mapping[str, Any]], str]:
        if place.module or not self._generates:
            name = self._name(place)
            return lambda kwargs: name
        prefill, decode = (self._name(place._replace(phase=p)) for p in ("prefill", "decode"))

        def by_phase(kwargs: Mapping[str, Any]) -> str:
            tokens, has_begun, self._has_begun = kwargs.get("input_ids"), self._has_begun, True
            return decode if has_begun and tokens is not None and tokens.shape[1] == 1 else prefill

        return by_phase

    def _name(self, place: Place) -> str:
        name = f"{_PREFIX}{len(self.places)}"
        self.places[name] = place
        return name


def _layers(module: nn.Module, path: str) -> Layers:
    if isinstance(module, torch.jit.ScriptModule) or module._compiled_call_impl is not None:
        return  # A mark would be skipped, or traced.
    yield module, path
    by_dynamo = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    if not by_dynamo and swap.owner(module) is None:
        yield from _below(module, f"{path}." if path else "")


def _below(module: nn.Module, prefix: str) -> Layers:
    for name, child in module.named_children():
        yield from _layers(child, prefix + name)
