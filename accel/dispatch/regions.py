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
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from accel.capture.call import forward, require_no_gradients, require_unobserved
from accel.dispatch import admission, budgets, rehearsal
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext, inside_accel
from accel.dispatch.executor import RISING, SLOWER, BuildRejectedError
from accel.dispatch.flop_counter import FlopCounter, Shares, uncounted
from accel.dispatch.forking import CallLock
from accel.dispatch.lookup import Captures
from accel.dispatch.module_runner import ModuleRunner, Refused
from accel.dispatch.records import Record
from accel.errors import UnsupportedError
from accel.guard.current import State
from accel.guard.side_effects import SideEffectError
from accel.guard.snapshot import Snapshot
from accel.guard.watch import Watch
from accel.model import swap
from accel.model.components import is_matrix, layers_with_products, separate_encoder
from accel.support.lru import LruCache

# Under backend="auto". Eager does this many FLOPs in about the time that a compiled call costs.
LEAST_FLOPS = 20_000_000
# A layer in which nothing could be compiled is tried again after this many calls of its component.
RETRY_CALLS = 64
_TOO_SMALL = "it is too small to gain from a build"


class _Region(ModuleRunner):
    def __init__(
        self, module: nn.Module, config: Configuration, lock: CallLock, captures: Captures
    ) -> None:
        super().__init__(module, config, lock, captures)
        self.changes = budgets.Changes()
        self.flops, self.was_divided = 0, False  # In its last attempt.
        self._has_changed = False
        self._state: Callable[[], State | None] = lambda: None
        self._subjects: LruCache[bool] = LruCache(64)

    def attempt(
        self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        self._has_changed, start = False, time.perf_counter()
        outcome = super().attempt(original, args, kwargs, rehearsing)
        self.changes.note_attempt(self._has_changed, time.perf_counter() - start)
        self.was_divided = type(outcome) is Refused and outcome.is_divisible
        return outcome

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        try:
            return self._run(snapshot, forward, args, kwargs, rehearsing, self._vet)
        except SideEffectError as error:
            self._meet((snapshot.key, error.footprint and error.footprint.digest))
            raise

    def _vet(self, context: CallContext) -> None:
        self._meet(context.subject)
        if self._state() is not context.state:
            self._state, self._has_changed = weakref.ref(context.state), True
        self.flops = context.capture.flops
        if self.config.may_yield and self.flops < LEAST_FLOPS:
            raise BuildRejectedError(_TOO_SMALL)

    def _meet(self, subject: object) -> None:
        if not self._subjects.recall(subject):
            self._has_changed = self._subjects.keep(subject, True)


class _Layer(NamedTuple):
    name: str
    weight_holder: nn.Module  # Itself, or a layer within it.
    kind: Hashable  # Equal for the blocks of a stack, and for experts.


class _Layers:
    """A component's submodules that may be regions, which this intercepts."""

    def __init__(self, component: nn.Module) -> None:
        # Dynamo would trace the interceptors, and each block anew.
        taken = list(filter(swap.is_given_to_dynamo, component.modules()))
        within = {layer for module in taken for layer in module.modules()}
        for module in taken:
            release(module)
        self.found: dict[nn.Module, _Layer] = {}
        for module, (name, holder) in layers_with_products(component).items():
            if module not in within:
                path = tuple([part for part in name.split(".") if not part.isdigit()])
                kind = type(module), path, *[each.shape for each in _own_weights(holder)]
                self.found[module] = _Layer(name, holder, kind)
                if swap.is_free(module):
                    swap.intercept(module, RegionHandler(module))
        self.holders = {layer.weight_holder for layer in self.found.values()}
        # Why nothing in a layer could be compiled, by the layer and the shapes of its inputs.
        self.plain: dict[tuple[nn.Module, Hashable], str] = {}
        self._calls, self._watch = 0, Watch()
        for module in component.modules():
            self._watch.container(module._modules)
            self._watch.names(vars(module), {"forward", "_compiled_call_impl"})
        self._watch.start()

    def serve_next_call(self) -> bool:
        self._calls += 1
        return self._calls < RETRY_CALLS and not self._watch.changed()


@dataclass
class _Call:
    """One call of the component."""

    regions: Regions
    layers: _Layers
    storages: dict[nn.Module, Hashable]  # Of the weight holders, as they are between calls.
    divided: dict[str, str]
    compiled: dict[str, Record] = field(default_factory=dict)
    prospects: int = 0  # Calls of layers that ran compiled, or may do so later.
    flops: int = 0  # In regions.
    library_flops: float = 0.0  # Those of them that their builds hand to PyTorch.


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
            if self._module in call.layers.found:
                return call.regions.run_layer(call, self._module, original, args, kwargs)
        elif (component := self.component) is not None and (runner := swap.owner(component)):
            return runner.run_part(self._module, original, args, kwargs)
        return original(*args, **kwargs)


class Regions:
    """One component's. What they do is added to its `record`."""

    def __init__(
        self, module: nn.Module, config: Configuration, lock: CallLock, record: Record
    ) -> None:
        self._module, self._config, self._lock, self._record = module, config, lock, record
        self._layers: _Layers | None = None
        self._regions: dict[nn.Module, _Region] = {}
        self._captures = Captures()
        self._shapes, self._idleness = budgets.Shapes(), budgets.Idleness()
        # Layers that have had prospects within them. A step cache may skip those on some calls.
        self._promising: LruCache[bool] = LruCache(4096)
        self._shared: dict[str, Any] = {}
        self._calls: Counter[str] = Counter()  # By why the component was not compiled whole.
        # By the reasons for which a call's modules ran in Python.
        self._shares: LruCache[Shares] = LruCache(256)
        self._latest = Shares(0.0, 0.0)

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
        if self._idleness.frees_now():
            self._layers, self._regions = None, {}

    def run(self, python: Callable[[], Any], reason: str) -> tuple[Any, bool]:
        """Return the result, and whether most of the products ran compiled."""
        with self._lock:
            layers = self._intercept_layers()
            storages = {holder: _storage(holder) for holder in layers.holders}
            call = _Call(self, layers, storages, {"": reason})
            self._idleness.note_use()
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
            shares = self._shares_of(call, counter)
            self._report(call, shares)
            return result, bool(call.compiled) and shares.between <= 0.5

    def run_layer(
        self,
        call: _Call,
        module: nn.Module,
        original: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
    ) -> Any:
        layer, python = call.layers.found[module], functools.partial(original, *args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        # A mask grows with each token of a text, and adds no product.
        sizes = _shapes(tensors[:1] + [x for x in tensors[1:] if x.is_floating_point()])
        if reason := call.layers.plain.get((module, sizes)):
            call.divided[layer.name] = reason
            return _plainly(python)
        # Packed copies would take the memory that offloading or a narrow dtype is meant to save.
        if _storage(layer.weight_holder) != call.storages[layer.weight_holder]:
            call.divided[layer.name] = "its weights are moved or cast for each call"
            return _plainly(python)

        shapes, prospects = _shapes(tensors), call.prospects
        with self._lock:
            region = self._regions.get(module)
            if (outcome := self._postponed(region, layer.kind, shapes)) is None:
                region = self._region(module, layer.name)
                rehearsing = rehearsal.current.get() is not None
                outcome = uncounted(region.attempt, original, args, kwargs, rehearsing)
                self._collect(call, layer.name, region, outcome)
        if type(outcome) is not Refused:
            call.prospects += 1
            return outcome
        call.divided[layer.name] = reason = outcome.reason
        if region and outcome.is_lasting:
            region.note_idle_call()
        result = python() if outcome.is_divisible else _plainly(python)
        with self._lock:
            outcome.after()
            if reason == _TOO_SMALL:
                self._shapes.never_build(layer.kind, shapes)
            elif not (reason.startswith(SLOWER) or (region and region.was_divided)):
                call.prospects += 1
            if call.prospects > prospects:
                self._promising.keep((layer.name, sizes), True)
            elif self._config.may_yield and not self._promising.recall((layer.name, sizes)):
                call.layers.plain[module, sizes] = reason
        return result

    def _postponed(
        self, region: _Region | None, kind: Hashable, shapes: Hashable
    ) -> Refused | None:
        """Why the region is not tried on this call, if it is not. `strict` asks for every build."""
        if self._config.strict:
            return None
        spend: Callable[[float], None]
        if (seconds_left := self._shapes.seconds_left(kind, shapes)) == math.inf:
            return Refused(_TOO_SMALL, lambda: None, is_divisible=False)
        if seconds_left > 0:
            reason = "its sizes keep changing"
            spend = functools.partial(self._shapes.spend, kind, shapes)
        elif region and region.changes.is_in_debt:
            reason, spend = "its attributes or weights keep changing", region.changes.note_python
        else:
            return None
        start = time.perf_counter()
        return Refused(reason, lambda: spend(time.perf_counter() - start), is_divisible=True)

    def _intercept_layers(self) -> _Layers:
        if not (self._layers and self._layers.serve_next_call()):
            self._layers = _Layers(self._module)
            for gone in self._regions.keys() - self._layers.found.keys():
                del self._regions[gone]
        return self._layers

    def _region(self, module: nn.Module, name: str) -> _Region:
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
        if not isinstance(outcome, Refused):
            call.compiled[name] = part
            call.flops += region.flops
            call.library_flops += region.flops * (part.library_share or 0.0)

    def _shares_of(self, call: _Call, counter: FlopCounter | None) -> Shares:
        """A call that was not counted has those of the last that was divided for like reasons."""
        reasons = frozenset(call.divided.values())
        if counter and (total := call.flops + counter.total):
            between = counter.total / total
            self._latest = Shares(between, between + call.library_flops / total)
            return self._shares.keep(reasons, self._latest)
        if not counter and reasons not in self._shares:
            self._calls[call.divided[""]] = 0  # Counting starts anew.
        return self._shares.fetch(reasons, lambda: self._latest)

    def _report(self, call: _Call, shares: Shares) -> None:
        record, parts = self._record, call.compiled.values()
        record.regions, record.divided = list(call.compiled), call.divided
        if not parts:
            return
        record.precision = max((part.precision for part in parts), key=RISING.index)
        record.error = max((part.error for part in parts if part.error is not None), default=None)
        has_kernels = any(part.library_share is not None for part in parts)
        record.library_share = shares.in_libraries if has_kernels else None
        record.moved = {
            _path(name, layer): form
            for name, part in call.compiled.items()
            for layer, form in part.moved.items()
        }


def attach(component: nn.Module) -> None:
    """Intercept what `generate` calls before the component's first call."""
    if (encoder := separate_encoder(component)) is not None and swap.is_free(encoder):
        swap.intercept(encoder, RegionHandler(encoder, component))


def release(component: nn.Module) -> None:
    """Put the component's layers back as they were."""
    for module in component.modules():
        if isinstance(swap.handler_of(module), RegionHandler):
            swap.intercept(module, None)


def _plainly(python: Callable[[], Any]) -> Any:
    """With no regions within it."""
    token = _current.set(False)
    try:
        return python()
    finally:
        _current.reset(token)


def _path(region: str, layer: str) -> str:
    """The name within the component of what a region calls "", "to_q" or "(attention)"."""
    return f"{region} {layer}".rstrip() if layer[:1] in ("", "(") else f"{region}.{layer}"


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


def _storage(module: nn.Module) -> Hashable:
    return tuple([(each.device, each.dtype) for each in _own_weights(module)])


def _own_weights(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in module._parameters.values() if each is not None]
