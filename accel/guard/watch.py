"""Notices that any of thousands of Python containers has changed, with no Python loop over them.

Most are empty tables of hooks, which need only stay empty. Most of the rest are dicts, which
Python stamps on each write, so only one with a new stamp has its items compared.
"""

from __future__ import annotations

import functools
import gc
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from itertools import chain, compress
from types import CellType, MappingProxyType
from typing import Any

from torch._C._dynamo.guards import dict_version

_UNSET = object()


class Watch:
    """Add what to watch, then `start`. Contents are compared by identity, never with `==`."""

    def __init__(self) -> None:
        self._containers: dict[int, Any] = {}
        self._restorable: set[int] = set()
        self._objects: list[object] = []
        self._reads: list[Callable[[], object]] = []
        self._writes: list[Callable[[Any], None]] = []
        self._probes: list[Callable[[], object]] = []

    def namespace(self, names: Mapping[str, Any]) -> None:
        """Watch a mapping that `roll_back` leaves alone."""
        if isinstance(names, MappingProxyType):  # A class's. The dict behind it has the stamp.
            (names,) = gc.get_referents(names)
        self._containers[id(names)] = names

    def container(self, container: Any) -> None:
        """Watch a dict, list, set or deque."""
        self._containers[id(container)] = container
        self._restorable.add(id(container))

    def type_of(self, value: object) -> None:
        self._objects.append(value)

    def variable(self, names: MutableMapping[str, Any], name: str) -> None:
        self._reads.append(functools.partial(names.get, name, _UNSET))
        self._writes.append(functools.partial(operator.setitem, names, name))

    def cell(self, cell: CellType) -> None:
        self._reads.append(functools.partial(getattr, cell, "cell_contents"))
        self._writes.append(functools.partial(setattr, cell, "cell_contents"))

    def probe(self, read: Callable[[], object]) -> None:
        """Watch a function's result, which is compared with `==`."""
        self._probes.append(read)

    def start(self) -> None:
        self._empty: list[Collection[Any]] = []
        self._stamped: list[dict[Any, Any]] = []
        self._views: list[Collection[Any]] = []
        for each in self._containers.values():
            if type(each) in (dict, OrderedDict, list, set) and not each:
                self._empty.append(each)
            elif type(each) is dict and _stamps_work():  # Reordering an OrderedDict leaves none.
                self._stamped.append(each)
            else:
                self._views += _views(each)
        self._stamps = list(map(dict_version, self._stamped))
        self._before = {key: _contents(each) for key, each in self._containers.items()}
        self._types = list(map(type, self._objects))
        self._values = list(map(operator.call, self._reads))
        self._items, self._summary = list(self._all_items()), self._summarise()

    def changed(self) -> bool:
        return (
            any(self._empty)
            or list(map(type, self._objects)) != self._types
            or self._summarise() != self._summary
            or not _same(self._all_items(), self._items)
            or self._a_dict_changed()
        )

    def roll_back(self) -> dict[int, Callable[[], None]]:
        """Undo all changes to containers, variables and cells, and return how to redo each."""
        redo: dict[int, Callable[[], None]] = {}
        for container in filter(self._differs, map(self._containers.get, self._restorable)):
            redo[id(container)] = functools.partial(_refill, container, _contents(container))
            _refill(container, self._before[id(container)])
        for read, write, value in zip(self._reads, self._writes, self._values, strict=True):
            if read() is not value:
                redo[id(write)] = functools.partial(write, read())
                write(value)
        return redo

    def _a_dict_changed(self) -> bool:
        stamps = list(map(dict_version, self._stamped))
        if stamps != self._stamps:
            written = compress(self._stamped, map(operator.ne, stamps, self._stamps))
            if any(map(self._differs, written)):
                return True
            self._stamps = stamps  # What was written has been put back.
        return False

    def _differs(self, container: Any) -> bool:
        now, before = _contents(container), self._before[id(container)]
        return len(now) != len(before) or not _same(now, before)

    def _all_items(self) -> chain[Any]:
        return chain(chain.from_iterable(self._views), map(operator.call, self._reads))

    def _summarise(self) -> list[object]:
        return [*map(len, self._views), *map(operator.call, self._probes)]


@functools.cache
def _stamps_work() -> bool:
    """Python 3.13.0 does not stamp an object's dict when an attribute is set."""

    class Sample:
        value = 0

    sample = Sample()
    sample.value = 1
    stamp = dict_version(vars(sample))
    sample.value = 2
    return dict_version(vars(sample)) != stamp


def _same(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return all(map(operator.is_, these, those))


def _views(container: Any) -> list[Collection[Any]]:
    return [container, container.values()] if isinstance(container, Mapping) else [container]


def _contents(container: Any) -> list[Any]:
    return list(chain.from_iterable(_views(container)))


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
