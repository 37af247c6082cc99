"""Notices, in about a millisecond for a UNet, that any of many Python containers has changed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping, MutableMapping
from itertools import chain
from types import CellType
from typing import Any

_UNSET = object()


class Watch:
    """Add what to watch, then `start`. Contents are compared by identity, never with `==`."""

    def __init__(self) -> None:
        self._views: list[Collection[Any]] = []
        self._objects: list[object] = []
        self._slots: list[tuple[Callable[[], object], Callable[[Any], None]]] = []
        self._probes: list[Callable[[], object]] = []
        self._restorable: list[tuple[Any, Any]] = []

    def namespace(self, names: Mapping[str, Any]) -> None:
        """Watch a mapping that `roll_back` leaves alone."""
        self._views.append(names.values())

    def container(self, container: Any) -> None:
        """Watch a dict, list, set or deque."""
        self._views.append(container)
        if isinstance(container, Mapping):
            self._views.append(container.values())
        self._restorable.append((container, _contents(container)))

    def type_of(self, value: object) -> None:
        self._objects.append(value)

    def variable(self, names: MutableMapping[str, Any], name: str) -> None:
        def write(value: object) -> None:
            names[name] = value

        self._slots.append((lambda: names.get(name, _UNSET), write))

    def cell(self, cell: CellType) -> None:
        def write(value: object) -> None:
            cell.cell_contents = value

        self._slots.append((lambda: cell.cell_contents, write))

    def probe(self, read: Callable[[], object]) -> None:
        """Watch a function's result, which is compared with `==`."""
        self._probes.append(read)

    def start(self) -> None:
        self._slot_values = [read() for read, _ in self._slots]
        self._items, self._summary = list(self._all_items()), self._summarise()

    def changed(self) -> bool:
        return self._summarise() != self._summary or not _same(self._all_items(), self._items)

    def roll_back(self) -> dict[int, Callable[[], None]]:
        """Undo all changes to containers, variables and cells, and return how to redo each."""
        redo: dict[int, Callable[[], None]] = {}
        for container, before in self._restorable:
            now = _contents(container)
            if len(now) != len(before) or not _same(now, before):
                redo[id(container)] = functools.partial(_refill, container, now)
                _refill(container, before)
        for (read, write), value in zip(self._slots, self._slot_values, strict=True):
            if read() is not value:
                redo[id(write)] = functools.partial(write, read())
                write(value)
        return redo

    def _all_items(self) -> chain[Any]:
        slots = [read() for read, _ in self._slots]
        return chain(chain.from_iterable(self._views), map(type, self._objects), slots)

    def _summarise(self) -> tuple[list[int], list[object]]:
        return list(map(len, self._views)), [read() for read in self._probes]


def _same(these: Any, those: Any) -> bool:
    return all(map(operator.is_, these, those))


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, MutableMapping):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
