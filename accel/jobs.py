"""One call of a component on its way to a build, and the `Context` that a backend gets for it."""

from __future__ import annotations

import abc
import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from accel import swap
from accel.capture.call import DEVICE_TYPES, Call, Entry, forward, is_leaf, require_unobserved
from accel.capture.captures import Capture
from accel.capture.structure import flatten, unflatten
from accel.capture.trace import trace
from accel.errors import UnsupportedError
from accel.guard import lora
from accel.guard.current import Guard, State
from accel.guard.snapshot import Snapshot
from accel.machine import source_digest
from accel.protocol import Executable, Graph, Item, Weight
from accel.store import Store

HALVES = (torch.float16, torch.bfloat16)
_QUIET_SECONDS = 2

# While a component is traced or checked, any compiled ones inside it must stay eager.
within_job = contextvars.ContextVar("within_job", default=False)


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


class Job(StoreContext):
    def __init__(self, name: str, store: Store, state: State, call: Call) -> None:
        self.name, self.store, self.state, self.call = name, store, state, call
        devices = state.devices or {tensor.device for tensor in call.tensors[:1]}
        if len(devices) != 1:
            raise UnsupportedError("its weights are not on one device")
        self.device: torch.device = next(iter(devices))
        self.key: Any = (state.key, call.form, call.shapes)
        self.capture: Capture
        self._traced: tuple[Capture, Graph] | None = None

    @property
    def description(self) -> str:
        shapes = ["x".join(map(str, shape)) for shape in self.call.shapes if shape]
        return f"{self.name} ({', '.join(shapes[:2])})"

    @property
    def fingerprint(self) -> str:
        return self.capture.fingerprint

    @property
    def stored_key(self) -> object:
        return [source_digest(), repr(self.key)]

    def trace(self) -> tuple[Capture, Graph]:
        self._traced = self._traced or trace(self.state.snapshot, self.call)
        return self._traced

    def graph(self) -> Graph:
        capture, graph = self.trace()
        if capture.fingerprint != self.fingerprint:
            raise StaleCaptureError
        return graph

    @property
    def halves(self) -> set[torch.dtype]:
        """The 16-bit dtypes among its weights, its inputs and autocast."""
        inputs = {tensor.dtype for tensor in self.call.tensors}
        return {*self.state.dtypes, *inputs, *self.call.autocast.values()}.intersection(HALVES)

    def weights(self) -> Mapping[str, Weight]:
        return self.state.weights_with(self.capture.constants)

    def run(self, executable: Executable) -> list[torch.Tensor]:
        inputs = self.capture.gather_inputs(self.call.leaves)
        if not (self.call.autocast or torch.is_grad_enabled()):
            return executable(self.weights(), inputs)
        with without_autocast_or_gradients():
            return executable(self.weights(), inputs)

    def run_eagerly(self) -> Any:
        """On the side of the real call. Lists are copied, since the module may use them up."""
        leaves: list[Any] = []
        structure = flatten((self.call.args, self.call.kwargs), leaves, is_leaf)
        args, kwargs = unflatten(structure, iter(leaves))
        return self.call.entry(self.state.snapshot.root.module, *args, **kwargs)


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


class open_job:
    """Gives a call's `Job`, with its LoRA scale applied meanwhile. A generator would be slower."""

    def __init__(
        self,
        name: str,
        store: Store,
        guard: Guard,
        snapshot: Snapshot,
        args: tuple,
        kwargs: dict[str, Any],
        entry: Entry = forward,
    ) -> None:
        self._module = snapshot.root.module
        self._scale, rest = lora.split_scale(self._module, kwargs)
        self._name, self._store, self._guard, self._snapshot = name, store, guard, snapshot
        self._arguments = args, rest, entry

    def __enter__(self) -> Job:
        lora.apply_scale(self._module, self._scale)
        self._token = within_job.set(True)
        try:
            call = Call(self._snapshot, *self._arguments)
            return Job(self._name, self._store, self._guard.state(self._snapshot), call)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        within_job.reset(self._token)
        lora.remove_scale(self._module, self._scale)
