"""Runs a component's own Python, and within it the largest submodules that can be compiled.

Every submodule that multiplies by weights is intercepted. While the component's call is under way,
each one that is called tries to run compiled. If it cannot, its own Python runs, and the submodules
that this calls try in turn. At any other time they are plain modules.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from accel.capture.call import require_no_gradients, require_unobserved
from accel.dispatch import admission, budgets, rehearsal
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import inside_accel
from accel.dispatch.flop_counter import uncounted
from accel.dispatch.forking import CallLock
from accel.dispatch.lookup import Captures
from accel.dispatch.records import Record
from accel.dispatch.refusals import Refused, SlowerError, TooSmallError
from accel.dispatch.region_layers import Layer, Layers, storage
from accel.dispatch.region_products import Catcher, Product, has_products, uncaught
from accel.dispatch.region_report import Division, Reporter
from accel.dispatch.region_runner import TOO_SMALL, RegionRunner
from accel.errors import UnsupportedError
from accel.model import swap
from accel.model.components import is_matrix, separate_encoder
from accel.support.lru import LruCache


@dataclass
class _Call:
    """One call of the component."""

    regions: Regions
    layers: Layers
    storages: dict[nn.Module, Hashable]  # Of the weight holders, as they are between calls.
    division: Division
    prospects: int = 0  # Calls of layers that ran compiled, or may do so later.


# False within a layer that has no regions.
_current: contextvars.ContextVar[_Call | bool | None] = contextvars.ContextVar(
    "regions", default=None
)


class RegionHandler:
    """It serves whichever component is being called, since two may share a layer.

    A layer that is called from outside its component's `forward` has that `component` too.
    """

    def __init__(self, module: nn.Module, component: nn.Module | None = None) -> None:
        self._module = module
        # Weak, so that an encoder that outlives its model does not keep it and its builds.
        self._component = None if component is None else weakref.ref(component)

    @property
    def component(self) -> nn.Module | None:
        return self._component() if self._component else None

    def for_copy(self, module: nn.Module) -> None:
        return None

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if (call := _current.get()) is False or inside_accel.get():
            return original(*args, **kwargs)
        if isinstance(call, _Call):
            if layer := call.layers.found.get(self._module):
                with uncaught():
                    return call.regions.run_layer(call, self._module, layer, original, args, kwargs)
        elif (component := self.component) is not None and (runner := swap.owner(component)):
            return runner.run_part(self._module, original, args, kwargs)
        return original(*args, **kwargs)


class Regions:
    """One component's. What they do is added to its `record`."""

    def __init__(
        self,
        module: nn.Module,
        config: Configuration,
        lock: CallLock,
        record: Record,
        needs_copies: bool,
    ) -> None:
        """`needs_copies` if the backend keeps packed weights whether or not they fit."""
        self._needs_copies = needs_copies
        self._module, self._config, self._lock = module, config, lock
        self._reporter = Reporter(record)
        self._layers: Layers | None = None
        self._regions: dict[nn.Module, RegionRunner] = {}
        self._products: dict[nn.Module, dict[str, Product]] = {}
        self._captures = Captures()
        self._shapes, self._idleness = budgets.Shapes(), budgets.Idleness()
        # Layers that have had prospects within them. A step cache may skip those on some calls.
        self._promising: LruCache[bool] = LruCache(4096)
        self._shared: dict[str, Any] = {}

    def may_serve(self, arguments: object) -> bool:
        try:
            require_unobserved()
            if torch.is_grad_enabled():
                inputs = filter(torch.is_tensor, tree_leaves(arguments))
                weights = (self._layers and self._layers.parameters()) or self._module.parameters()
                require_no_gradients(itertools.chain(inputs, weights))
        except UnsupportedError:
            return False
        if self._regions:
            return True
        children = self._module.children()
        if not any(is_matrix(weight) for child in children for weight in child.parameters()):
            return False
        weights = list(self._module.parameters())
        return admission.has_memory_for_weights(weights, self._config.precision, self._needs_copies)

    def note_whole_call(self) -> None:
        self._reporter.note_whole_call()
        if self._idleness.frees_now():
            self.unload()

    def unload(self) -> None:
        self._layers, self._regions, self._products = None, {}, {}

    def run(self, python: Callable[[], Any], reason: str) -> tuple[Any, bool]:
        """Return the result, and whether most of the products ran compiled."""
        with self._lock:
            layers = self._intercept_layers()
            storages = {holder: storage(holder) for holder in layers.holders}
            call = _Call(self, layers, storages, self._reporter.begin(reason))
            self._idleness.note_use()
        token = _current.set(call)
        try:
            with call.division.counter or contextlib.nullcontext():
                result = python()
        finally:
            _current.reset(token)
        with self._lock:
            return result, self._reporter.end(call.division)

    def run_layer(
        self,
        call: _Call,
        module: nn.Module,
        layer: Layer,
        original: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
    ) -> Any:
        python = functools.partial(original, *args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        # A mask grows with each token of a text, and adds no product.
        sizes = _shapes(tensors[:1] + [x for x in tensors[1:] if x.is_floating_point()])
        if reason := call.layers.plain.get((module, sizes)):
            call.division.divided[layer.name] = reason
            return _plainly(python)
        # Packed copies would take the memory that offloading or a narrow dtype is meant to save.
        if storage(layer.weight_holder) != call.storages[layer.weight_holder]:
            call.division.divided[layer.name] = "its weights are moved or cast for each call"
            return _plainly(python)

        shapes, prospects = _shapes(tensors), call.prospects
        with self._lock:
            region = self._regions.get(module)
            if (outcome := self._postponed(region, layer.kind, shapes)) is None:
                region = self._region(module, layer.name)
                rehearsing = rehearsal.current.get() is not None
                outcome = uncounted(region.attempt, original, args, kwargs, rehearsing)
                self._reporter.collect(region.record)
                if type(outcome) is not Refused:
                    call.division.note_compiled(layer.name, region.record, region.flops)
        if type(outcome) is not Refused:
            call.prospects += 1
            return outcome
        call.division.divided[layer.name] = reason = outcome.reason
        if region and outcome.is_lasting:
            region.note_idle_call()
        if not outcome.is_divisible:
            result = _plainly(python)
        elif region and region.was_divided and has_products(module):
            products = self._products.setdefault(module, {})
            with Catcher(module, products, functools.partial(self._run_product, call, layer)):
                result = python()
        else:
            result = python()
        with self._lock:
            outcome.after()
            if outcome.kind is TooSmallError:
                self._shapes.never_build(layer.kind, shapes)
            elif not (outcome.kind is SlowerError or (region and region.was_divided)):
                call.prospects += 1
            if call.prospects > prospects:
                self._promising.keep((layer.name, sizes), True)
            elif self._config.may_yield and not self._promising.recall((layer.name, sizes)):
                call.layers.plain[module, sizes] = reason
        return result

    def _run_product(
        self, call: _Call, layer: Layer, product: Product, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        within = layer._replace(
            name=f"{layer.name} {product.label}", kind=(layer.kind, product.label)
        )
        return self.run_layer(call, product, within, product.forward, args, kwargs)

    def _postponed(
        self, region: RegionRunner | None, kind: Hashable, shapes: Hashable
    ) -> Refused | None:
        """Why the region is not tried on this call, if it is not. `strict` asks for every build."""
        if self._config.strict:
            return None
        spend: Callable[[float], None]
        if (seconds_left := self._shapes.seconds_left(kind, shapes)) == math.inf:
            return Refused(TOO_SMALL, lambda: None, TooSmallError)
        if seconds_left > 0:
            reason = "its sizes keep changing"
            spend = functools.partial(self._shapes.spend, kind, shapes)
        elif region and region.changes.is_in_debt:
            reason, spend = "its attributes or weights keep changing", region.changes.note_python
        else:
            return None
        start = time.perf_counter()
        return Refused(reason, lambda: spend(time.perf_counter() - start))

    def _intercept_layers(self) -> Layers:
        if not (self._layers and self._layers.serve_next_call()):
            self._layers = Layers(self._module, RegionHandler)
            for gone in self._regions.keys() - self._layers.found.keys():
                if not isinstance(gone, Product):
                    for each in (gone, *self._products.pop(gone, {}).values()):
                        self._regions.pop(each, None)
        return self._layers

    def _region(self, module: nn.Module, name: str) -> RegionRunner:
        if module not in self._regions:
            config = self._config.for_region(name, self._shared)
            self._regions[module] = RegionRunner(module, config, self._lock, self._captures)
        return self._regions[module]


def attach(component: nn.Module) -> None:
    """Intercept what `generate` calls before the component's first call."""
    if (encoder := separate_encoder(component)) is not None and swap.is_free(encoder):
        swap.intercept(encoder, RegionHandler(encoder, component))


def release(component: nn.Module) -> None:
    """Put the component's layers back as they were."""
    swap.release(component, RegionHandler)


def _plainly(python: Callable[[], Any]) -> Any:
    """With no regions within it."""
    token = _current.set(False)
    try:
        return python()
    finally:
        _current.reset(token)


def _tensors(values: Iterable[Any], depth: int = 3) -> list[torch.Tensor]:
    """Quicker than `tree_leaves`, and it ends on a list that holds itself."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif depth and isinstance(value, tuple | list | dict):
            found += _tensors(value.values() if isinstance(value, dict) else value, depth - 1)
    return found


def _shapes(tensors: Iterable[torch.Tensor]) -> Hashable:
    return tuple([None if tensor.is_nested else tensor.shape for tensor in tensors])
