"""Runs a component's own Python, and within it the largest submodules that can be compiled.

Every submodule that multiplies by weights is intercepted. While the component's call is under way,
each one that is called tries to run compiled. If it cannot, its own Python runs, and the submodules
that this calls try in turn. At any other time they are plain modules.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from accel.capture.call import forward, require_no_gradients, require_unobserved
from accel.dispatch import admission, rehearsal
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext, inside_accel
from accel.dispatch.executor import RISING, BuildRejectedError
from accel.dispatch.flop_counter import FlopCounter, uncounted
from accel.dispatch.forking import CallLock
from accel.dispatch.lookup import Captures
from accel.dispatch.module_runner import ModuleRunner, Refused
from accel.dispatch.records import Record
from accel.errors import UnsupportedError
from accel.guard.snapshot import Snapshot
from accel.model import swap
from accel.model.components import is_matrix, layers_with_products, separate_encoder
from accel.support.lru import LruCache

# Under backend="auto". Eager does this many FLOPs in about the time that a compiled call costs.
LEAST_FLOPS = 20_000_000
# Sizes may depend on values, as the tokens of an expert do. So after this many shapes, layers of
# one kind get a build for another only once eager has spent about as long on it as a build takes.
FREE_SHAPES, BUILD_SECONDS = 8, 0.5
_TOO_SMALL = "it is too small to gain from a build"


class _Region(ModuleRunner):
    flops = 0  # Of its last call.

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        return self._run(snapshot, forward, args, kwargs, rehearsing, self._require_worthwhile)

    def _require_worthwhile(self, context: CallContext) -> None:
        self.flops = context.capture.flops
        if self.config.may_yield and self.flops < LEAST_FLOPS:
            raise BuildRejectedError(_TOO_SMALL)


@dataclass(frozen=True)
class _Layer:
    """A submodule as it is between calls."""

    name: str
    weight_holder: nn.Module  # Itself, or a layer within it.
    storage: Hashable


@dataclass
class _Call:
    """One call of the component."""

    regions: Regions
    layers: dict[nn.Module, _Layer]
    divided: dict[str, str]
    compiled: dict[str, Record] = field(default_factory=dict)
    flops: int = 0  # In regions.
    library_flops: float = 0.0  # Those of them that their builds hand to PyTorch.


_current: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("regions", default=None)


@dataclass(frozen=True)
class RegionHandler:
    """It serves whichever component is being called, since two may share a layer.

    A layer that is called from outside its component's `forward` has that `component` too.
    """

    module: nn.Module
    component: nn.Module | None = None

    def for_copy(self, module: nn.Module) -> None:
        return None

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if inside_accel.get():
            return original(*args, **kwargs)
        if (call := _current.get()) is not None and self.module in call.layers:
            return call.regions.run_layer(call, self.module, original, args, kwargs)
        if call is None and self.component is not None and (runner := swap.owner(self.component)):
            return runner.run_part(self.module, original, args, kwargs)
        return original(*args, **kwargs)


class Regions:
    """One component's. What they do is added to its `record`."""

    def __init__(
        self, module: nn.Module, config: Configuration, lock: CallLock, record: Record
    ) -> None:
        self._module, self._config, self._lock, self._record = module, config, lock, record
        self._regions: dict[nn.Module, _Region] = {}
        self._captures = Captures()
        self._shapes = _Shapes()
        self._shared: dict[str, Any] = {}
        self._calls: Counter[str] = Counter()  # By why the component was not compiled whole.
        self._is_lasting = False
        # Of the FLOPs in the last call that was counted.
        self._share_between, self._library_share = 0.0, 0.0

    def may_serve(self, arguments: object) -> bool:
        try:
            require_unobserved()
            if torch.is_grad_enabled():
                inputs = filter(torch.is_tensor, tree_leaves(arguments))
                require_no_gradients(itertools.chain(inputs, self._module.parameters()))
        except UnsupportedError:
            return False
        children = self._module.children()
        if not any(is_matrix(weight) for child in children for weight in child.parameters()):
            return False
        return bool(self._regions) or admission.has_memory_for_weights(
            list(self._module.parameters()), self._config.precision
        )

    def note_whole_call(self) -> None:
        if self._record.divided:
            self._record.regions, self._record.divided = [], {}
        if self._is_lasting:  # The hook or patch has gone, and their packed weights would idle.
            self._regions, self._is_lasting = {}, False

    def run(self, python: Callable[[], Any], reason: str, is_lasting: bool) -> tuple[Any, bool]:
        """Return the result, and whether most of the products ran compiled."""
        with self._lock:
            call = _Call(self, self._intercept_layers(), {"": reason})
            self._is_lasting = is_lasting
            self._calls[reason] += 1
            # Counting slows every operator, so it is done in calls 1, 2, 4, 8 and so on.
            counter = FlopCounter() if self._calls[reason].bit_count() == 1 else None
        token = _current.set(call)
        try:
            with counter or contextlib.nullcontext():
                result = python()
        finally:
            _current.reset(token)
        with self._lock:
            if counter and (total := call.flops + counter.total):
                self._share_between = counter.total / total
                self._library_share = self._share_between + call.library_flops / total
            self._report(call)
            return result, bool(call.compiled) and self._share_between <= 0.5

    def run_layer(
        self,
        call: _Call,
        module: nn.Module,
        original: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
    ) -> Any:
        layer = call.layers[module]
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        kind, shapes = _kind(module, layer), tuple([tensor.shape for tensor in tensors])
        # Packed copies would take the memory that offloading or a narrow dtype is meant to save.
        if _storage(layer.weight_holder) != layer.storage:
            call.divided[layer.name] = "its weights are moved or cast for each call"
            return _plainly(call, original, args, kwargs)
        with self._lock:
            seconds_left = self._shapes.seconds_left(kind, shapes)
        if seconds_left == math.inf:
            call.divided[layer.name] = _TOO_SMALL
            return _plainly(call, original, args, kwargs)
        if seconds_left > 0:
            call.divided[layer.name] = "its sizes keep changing"
            start, result = time.perf_counter(), original(*args, **kwargs)
            with self._lock:
                self._shapes.spend(kind, shapes, time.perf_counter() - start)
            return result

        region = self._region(module, layer.name)
        rehearsing = rehearsal.current.get() is not None
        outcome = uncounted(region.attempt, original, args, kwargs, rehearsing)
        with self._lock:
            self._collect(call, layer.name, region, outcome)
            if type(outcome) is Refused and outcome.reason == _TOO_SMALL:
                self._shapes.spend(kind, shapes, -math.inf)
        if type(outcome) is not Refused:
            return outcome
        if outcome.is_lasting:
            region.unload()
        if not outcome.is_divisible:
            return _plainly(call, original, args, kwargs)
        result = original(*args, **kwargs)
        with self._lock:
            outcome.after()
        return result

    def _intercept_layers(self) -> dict[nn.Module, _Layer]:
        layers = {}
        for module, (name, holder) in layers_with_products(self._module).items():
            if swap.is_free(module):
                swap.intercept(module, RegionHandler(module))
            layers[module] = _Layer(name, holder, _storage(holder))
        for gone in self._regions.keys() - layers.keys():
            del self._regions[gone]
        return layers

    def _region(self, module: nn.Module, name: str) -> _Region:
        with self._lock:
            if module not in self._regions:
                config = self._config.for_region(name, self._shared)
                self._regions[module] = _Region(module, config, self._lock, self._captures)
            return self._regions[module]

    def _collect(self, call: _Call, name: str, region: _Region, outcome: object) -> None:
        total, part = self._record, region.record
        total.builds += part.builds
        total.cache_hits += part.cache_hits
        total.guard_seconds += part.guard_seconds
        total.artifacts += [folder for folder in part.artifacts if folder not in total.artifacts]
        part.builds, part.cache_hits, part.guard_seconds, part.artifacts = 0, 0, 0.0, []
        if isinstance(outcome, Refused):
            call.divided[name] = outcome.reason
        else:
            call.compiled[name] = part
            call.flops += region.flops
            call.library_flops += region.flops * (part.library_share or 0.0)

    def _report(self, call: _Call) -> None:
        record, parts = self._record, call.compiled.values()
        record.regions, record.divided = list(call.compiled), call.divided
        if not parts:
            return
        record.precision = max((part.precision for part in parts), key=RISING.index)
        record.error = max((part.error for part in parts if part.error is not None), default=None)
        has_kernels = any(part.library_share is not None for part in parts)
        record.library_share = self._library_share if has_kernels else None
        record.moved = {
            _path(name, layer): form
            for name, part in call.compiled.items()
            for layer, form in part.moved.items()
        }


class _Shapes:
    """Which shapes of input are worth a build, for each kind of layer."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._seconds_left: LruCache[float] = LruCache(4096)

    def seconds_left(self, kind: Hashable, shapes: Hashable) -> float:
        """How much longer these run eagerly before they get a build."""
        return self._seconds_left.fetch((kind, shapes), self._price, kind)

    def spend(self, kind: Hashable, shapes: Hashable, seconds: float) -> None:
        self._seconds_left.keep((kind, shapes), self.seconds_left(kind, shapes) - seconds)

    def _price(self, kind: Hashable) -> float:
        self._counts[kind] += 1
        return 0.0 if self._counts[kind] <= FREE_SHAPES else BUILD_SECONDS


def attach(component: nn.Module) -> None:
    """Intercept what `generate` calls before the component's first call."""
    if (encoder := separate_encoder(component)) is not None and swap.is_free(encoder):
        swap.intercept(encoder, RegionHandler(encoder, component))


def release(component: nn.Module) -> None:
    """Put the component's layers back as they were."""
    for module in component.modules():
        if isinstance(swap.handler_of(module), RegionHandler):
            swap.intercept(module, None)


def _plainly(call: _Call, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """With no regions within it."""
    token = _current.set(replace(call, layers={}))
    try:
        return original(*args, **kwargs)
    finally:
        _current.reset(token)


def _path(region: str, layer: str) -> str:
    """The name within the component of what a region calls "", "to_q" or "(attention)"."""
    return f"{region} {layer}".rstrip() if layer[:1] in ("", "(") else f"{region}.{layer}"


def _kind(module: nn.Module, layer: _Layer) -> Hashable:
    """Equal for the blocks of a stack, and for experts."""
    path = tuple([part for part in layer.name.split(".") if not part.isdigit()])
    return type(module), path, *[each.shape for each in _own_weights(layer.weight_holder)]


def _storage(module: nn.Module) -> Hashable:
    return tuple([(each.device, each.dtype) for each in _own_weights(module)])


def _own_weights(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in module._parameters.values() if each is not None]
