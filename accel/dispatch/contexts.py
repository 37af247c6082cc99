"""One call of a component on its way to a build, and the `Context` that a backend gets for it."""

from __future__ import annotations

import abc
import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from accel.capture.call import DEVICE_TYPES, Call, Entry, forward, is_leaf, require_unobserved
from accel.capture.captures import Capture, Opening
from accel.capture.placement import Owner, corrections, in_order, placed
from accel.capture.replay import flatten_result, with_changes
from accel.capture.structure import Flattener, changeable, unflatten
from accel.capture.trace import Refusal, Traced, trace
from accel.dispatch.forking import CallLock
from accel.errors import UnsupportedError
from accel.guard import lora
from accel.guard.current import Guard, State
from accel.guard.footprint import Footprint
from accel.guard.snapshot import Snapshot
from accel.model import swap
from accel.protocol import Executable, Graph, Item, Weight
from accel.store import Store

_QUIET_SECONDS = 2

# While a component is traced or checked, any compiled ones inside it must stay eager.
inside_accel = contextvars.ContextVar("inside_accel", default=False)


class StaleCaptureError(Exception):
    """The call no longer traces as it did when it was stored, as under another PyTorch."""


class StoreContext(abc.ABC):
    name: str
    store: Store
    exported: Path | None = None

    @property
    @abc.abstractmethod
    def description(self) -> str: ...

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @abc.abstractmethod
    def graph(self) -> Graph: ...

    def cached(self, kind: str, key: object, make: Callable[[Path], None]) -> Path:
        with self.store.open(kind, key, make, self.description) as folder:
            return folder

    def progress(self, items: Sequence[Item], description: str) -> Iterable[Item]:
        title = f"accel: {self.name}, {description}"
        return tqdm(items, desc=title, delay=_QUIET_SECONDS, leave=False)


class CallContext(StoreContext):
    def __init__(self, name: str, store: Store, state: State, call: Call) -> None:
        self.name, self.store, self.state, self.call = name, store, state, call
        devices = state.devices or {tensor.device for tensor in call.tensors[:1]}
        if len(devices) != 1:
            raise UnsupportedError("its weights are not on one device")
        self.device: torch.device = next(iter(devices))
        self.key: Any = (state.key, call.form, call.shapes, call.strides)
        self.capture: Capture
        self.footprint: Footprint
        self._traced: Traced | Refusal | None = None
        self.open_trace: Traced | None = None
        # Other threads' calls may run within this, so it must not look at the model.
        self.unlocked: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext

    @property
    def description(self) -> str:
        shapes = ["x".join(map(str, shape)) for shape in self.call.shapes if shape]
        return f"{self.name} ({', '.join(shapes[:2])})"

    @property
    def fingerprint(self) -> str:
        return self.capture.fingerprint

    @property
    def subject(self) -> object:
        """The code, state and weights' values that compute this call, apart from its sizes."""
        weights = self.weights()
        held = [weights[name].version for name in self.capture.held] if self.capture.held else ()
        return self.state.key, self.footprint.digest, self.state.checkpoint, *held, self.call.form

    def trace(self) -> Traced | Refusal:
        self._traced = self._traced or trace(self.state.snapshot, self.call)
        return self._traced

    def graph(self) -> Graph:
        traced = self.trace()
        if isinstance(traced, Refusal) or not self.capture.agrees_with(traced[0]):
            raise StaleCaptureError
        return traced[1]

    def open_graph(self, opening: Opening) -> Graph:
        traced = self.open_trace or trace(self.state.snapshot, self.call, opening.axes)
        if isinstance(traced, Refusal) or traced[0].fingerprint != opening.fingerprint:
            raise StaleCaptureError
        return traced[1]

    @property
    def half_dtypes(self) -> set[torch.dtype]:
        return self.call.half_dtypes(self.state.dtypes)

    def weights(self) -> Mapping[str, Weight]:
        capture = self.capture
        return self.state.weights_with(self.footprint.weights(capture.held, capture.constants))

    def run(self, executable: Executable) -> list[torch.Tensor]:
        inputs, count = self.capture.gather_inputs(self.call.leaves), len(self.capture.outputs)
        if not (self.call.autocast or torch.is_grad_enabled()):
            results = executable(self.weights(), inputs)
        else:
            with without_autocast_or_gradients():
                results = executable(self.weights(), inputs)
        if not all(results[count:]):
            raise UnsupportedError("one of its assertions fails")
        return results[:count]

    def finish(self, outputs: Sequence[torch.Tensor]) -> Any:
        """Make the call's changes to its arguments, and return its result."""
        tensors = placed(outputs, self.capture.placements, self._owner)
        containers = self.call.containers
        result, *contents = unflatten(self.capture.structure, iter(tensors), [*containers])
        for number, new in zip(self.capture.changed, contents, strict=True):
            (old := changeable(containers[number])).clear()
            (old.update if type(new) is dict else old.extend)(new)
        return result

    def run_eagerly(self) -> Any:
        """Run the model on copies of the call's lists and dicts. Return tensors as `run` does."""
        flattener, containers = Flattener(is_leaf), []  # type: ignore[var-annotated]
        structure = flattener.flatten((self.call.args, self.call.kwargs))
        args, kwargs = unflatten(structure, iter(flattener.leaves), containers)
        with torch.set_grad_enabled(self.call.records_gradients):
            result = self.call.entry(self.state.snapshot.root.module, *args, **kwargs)
        _, real = flatten_result(with_changes(result, containers, self.capture.changed), containers)
        if orders := corrections(real, self.capture.placements):
            with contextlib.suppress(OSError):
                self.store.remember("checks", self._layouts_key, lambda: orders, self.description)
            self._correct(orders)
        return real

    def recall_layouts(self) -> None:
        """Apply to a new capture what a check has seen of the results' strides, at any size."""
        self._correct(self.store.recall("checks", self._layouts_key) or [])

    @property
    def _layouts_key(self) -> object:
        return ["layouts", self.state.key, self.footprint.digest, repr(self.call.form)]

    def _correct(self, orders: Sequence[tuple[int, list[int]]]) -> None:
        for number, axes in orders:
            shapes = [shape for shape, _ in self.capture.outputs[number:][:1]]
            if shapes and len(shapes[0]) == len(axes):
                self.capture.placements[number] = in_order(shapes[0], axes)

    def _owner(self, owner: Owner) -> torch.Tensor:
        if isinstance(owner, int):
            return self.call.leaves[owner]
        source = self.state.snapshot.sources.get(owner)
        if source and source.encoding:
            raise UnsupportedError("it returns a quantised weight")
        return source.tensor if source else self.footprint.tensors[owner]


@contextlib.contextmanager
def without_autocast_or_gradients() -> Iterator[None]:
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, DEVICE_TYPES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def require_capturable(module: nn.Module, original: Callable[..., Any]) -> None:
    require_unobserved()
    if not swap.is_unpatched(module, original):
        raise UnsupportedError("it had been given another `forward` before it was compiled")


class open_context:
    """Gives a `CallContext`, and applies its LoRA scale. `contextmanager` would be slower."""

    def __init__(
        self,
        name: str,
        store: Store,
        guard: Guard,
        snapshot: Snapshot,
        args: tuple,
        kwargs: dict[str, Any],
        entry: Entry = forward,
        lock: CallLock | None = None,
    ) -> None:
        """With a `lock`, which the caller holds, the context may release it for a while."""
        self._lock = lock
        self._module = snapshot.root.module
        self._scale, rest = lora.split_scale(self._module, kwargs)
        self._name, self._store, self._guard, self._snapshot = name, store, guard, snapshot
        self._arguments = args, rest, entry

    def __enter__(self) -> CallContext:
        lora.apply_scale(self._module, self._scale)
        self._token = inside_accel.set(True)
        try:
            call = Call(self._snapshot, *self._arguments)
            context = CallContext(self._name, self._store, self._guard.state(self._snapshot), call)
            context.unlocked = self._unlocked
            return context
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        inside_accel.reset(self._token)
        lora.remove_scale(self._module, self._scale)

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        lora.remove_scale(self._module, self._scale)
        try:
            with self._lock.released() if self._lock else contextlib.nullcontext():
                yield
        finally:
            lora.apply_scale(self._module, self._scale)
