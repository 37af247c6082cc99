"""Decides which of a backend's packed weights go into the work folder, and names them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from accel.errors import AccelError
from accel.guard.current import LiveWeight, are_unchanged
from accel.machine import source_digest
from accel.protocol import MappedBytes, Packing
from accel.store import Store, digest, packed


def stored(store: Store, owner: str, packings: Sequence[Packing]) -> list[MappedBytes | None]:
    """This is `Settings.stored`."""
    names = list(map(_name, packings))
    named = {name: each for name, each in zip(names, packings, strict=True) if name}
    found = packed.find(store, {name: each.size for name, each in named.items()})
    new = {name: each for name, each in named.items() if name not in found and each.is_first}

    def make() -> Iterator[memoryview]:
        yield from (each.make() for each in new.values())
        # Bytes from other weights than their names say would mislead every later process.
        if not are_unchanged(weight for each in new.values() for weight in each.weights):
            raise AccelError("The weights changed while they were packed.")

    found |= packed.add(store, {name: each.size for name, each in new.items()}, make, owner)
    return [found.get(name) for name in names]


def _name(packing: Packing) -> str:
    """Empty with a LoRA folded in, since each of its scales would need another copy."""
    if not all(isinstance(x, LiveWeight) and not x.source.adapters for x in packing.weights):
        return ""
    versions = repr([weight.version for weight in packing.weights])
    return digest([source_digest(), packing.recipe, versions])  # Our code decodes quantised ones.
