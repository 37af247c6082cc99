"""The guard that runs before each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
import xxhash
from torch import nn

from accel.errors import UnsupportedError
from accel.guard import lora, mapped, quantised, weight_norm
from accel.guard.snapshot import Snapshot, Source
from accel.guard.versions import Reading, Version, rehashed, unusual_strides
from accel.protocol import Encoded, Weight
from accel.store import Store, digest
from accel.support.files import in_threads


@dataclass(frozen=True)
class LiveWeight:
    version: tuple
    source: Source

    @property
    def encoded(self) -> Encoded | None:
        return self.source.encoding.encoded if self.source.encoding else None

    @property
    def row_bytes_in_file(self) -> int:
        tensor = self.source.tensor
        is_in_file = not self.source.encoding and mapped.stays_in_file(tensor)
        return tensor.nbytes // len(tensor) if is_in_file else 0

    def read(self) -> torch.Tensor:
        return self._values(self.source.tensor)

    def read_once(self) -> torch.Tensor:
        tensor = self.source.tensor
        return self._values(tensor if self.source.encoding else mapped.from_file(tensor))

    def _values(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.source.encoding:
            return self.source.encoding.decode()
        adapters = self.source.adapters
        scales = [scale for *_, scale in self.version[1:]]
        return lora.fold(tensor, adapters, scales) if adapters else tensor.detach()


class State:
    """A component's code, Python state and weights, for as long as none of them changes."""

    def __init__(self, snapshot: Snapshot, versions: list[tuple]) -> None:
        self.snapshot = snapshot
        self.versions = versions
        self.weights = {
            name: LiveWeight(each, source)
            for (name, source), each in zip(snapshot.sources.items(), versions, strict=True)
        }
        self._bases: list[Version] = [base for base, *_ in versions]
        self.devices = {base.device for base in self._bases}
        self.dtypes = frozenset(base.dtype for base in self._bases)
        tensors = [source.tensor for source in snapshot.sources.values()]
        kinds = [(tensor.shape, tensor.dtype, unusual_strides(tensor)) for tensor in tensors]
        self.key = digest([snapshot.key, repr(kinds)])
        self.normed = [weight_norm.Normed(layer, hook) for _, layer, hook in snapshot.normed]
        self._merged: tuple[object, Mapping[str, Weight]] = (None, {})

    def weights_with(self, others: Mapping[str, Weight]) -> Mapping[str, Weight]:
        """The same object while nothing changes, which spares a backend comparing versions."""
        if self._merged[0] is not others:
            self._merged = others, {**self.weights, **others}
        return self._merged[1]

    @functools.cached_property
    def checkpoint(self) -> str:
        """Names the weights' values, without any folded LoRA."""
        return digest([base.hashed for base in self._bases])


class Guard:
    def __init__(self, module: nn.Module, store: Store | None = None) -> None:
        self._module, self._store = module, store
        quantised.take_over_dequantised(module)
        self._snapshot: Snapshot | None = None
        self._state: State | None = None
        self._reading = Reading([])
        self._scales: list[float] = []

    def snapshot(self) -> Snapshot:
        if self._snapshot is None or self._snapshot.watch.changed():
            self._snapshot = self._state = None
            self._reading = Reading([])  # It would keep replaced weights alive.
            try:
                self._snapshot = Snapshot(self._module)
            except RecursionError:
                raise UnsupportedError("its Python state is nested too deeply to follow") from None
        return self._snapshot

    def state(self, snapshot: Snapshot) -> State:
        """Return the same object as last time unless something has changed."""
        scales = [adapter.scale for adapter in snapshot.adapters]
        if self._state is None or scales != self._scales or not self._reading.holds():
            reading = Reading(snapshot.weights, self._store)
            versions = [_version(source, reading.of) for source in snapshot.sources.values()]
            if self._state is None or self._state.versions != versions:
                self._state = State(snapshot, versions)
            self._reading, self._scales = reading, scales
        return self._state


def are_unchanged(weights: Iterable[Weight]) -> bool:
    """Whether they still have their versions, by reading every byte again."""
    version_of = functools.partial(rehashed, storages={})

    def holds(weight: Weight) -> bool:
        if not isinstance(weight, LiveWeight):
            return False
        return _version(weight.source, version_of) == weight.version

    return all(in_threads(holds, {id(each): each for each in weights}.values()))


def _version(source: Source, version_of: Callable[[torch.Tensor], Version]) -> tuple:
    if source.encoding:
        parts = source.encoding.encoded.format, *map(version_of, source.parts)
        x, hashed = source.tensor, xxhash.xxh3_128_intdigest(repr(parts).encode())
        return (Version(hashed, 0, x.stride(), x.shape, x.dtype, x.device),)
    adapters = ((version_of(a.down), version_of(a.up), a.scale) for a in source.adapters)
    return (version_of(source.tensor), *adapters)
