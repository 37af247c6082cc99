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
from itertools import chain, compress, filterfalse
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch._C._dynamo.guards import dict_version

UNSET: Any = object()
# Python adds these to a class when it is first copied or inspected.
_CLASS_CACHES = ("__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__")


class Change(NamedTuple):
    undo: Callable[[], object]
    redo: Callable[[], object]
    fills_cache: bool  # Whether it only added to a dict or a set, or set what was None.


class _Place:
    """Holds one object, and remembers which it held when it was first seen."""

    stamped: dict[Any, Any] | None = None  # A dict that any change to the place writes to.

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.read, self.write, self.before = read, write, read()

    def differs(self) -> bool:
        return self.read() is not self.before

    def changes(self) -> dict[object, Change]:
        return {None: _change(self.write, self.before, self.read())}


class _Array(_Place):
    def __init__(self, array: np.ndarray) -> None:
        def write(data: bytes) -> None:
            array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

        super().__init__(array.tobytes, write)

    def differs(self) -> bool:
        return self.read() != self.before


class _Container(_Place):
    def __init__(self, container: Any) -> None:
        super().__init__(lambda: list(chain(*_views(container))), self._refill)
        self.container = container
        if type(container) is dict:  # Reordering an OrderedDict leaves no stamp.
            self.stamped = container

    def differs(self) -> bool:
        now = self.read()
        return len(now) != len(self.before) or not _same(now, self.before)

    def changes(self) -> dict[object, Change]:
        now = self.container
        if isinstance(now, Mapping):
            pairs = _pairs(self.before)
            grew = all(key in now and (old is None or now[key] is old) for key, old in pairs)
        else:
            grew = isinstance(now, set) and now.issuperset(self.before)
        return {None: _change(self.write, self.before, self.read())._replace(fills_cache=grew)}

    def _refill(self, contents: list[Any]) -> None:
        container = self.container
        if not isinstance(container, MutableMapping):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(contents)
            return
        # Other threads may be reading it, so it is emptied only to restore its order.
        wanted = dict(_pairs(contents))
        for key in container.keys() - wanted.keys():
            del container[key]
        if list(container) != list(wanted)[: len(container)]:
            container.clear()
        for key, value in wanted.items():
            container[key] = value


class _Namespace(_Place):
    """Some of the names in a dict, or with None all but the `ignored`.

    A class's is written through it.
    """

    def __init__(
        self,
        table: dict[str, Any],
        names: set[str] | None,
        cls: type | None,
        undoable: bool,
        ignored: Collection[str] = _CLASS_CACHES,
    ) -> None:
        self._ignored = ignored
        self.stamped, self._names, self._table, self._cls = table, names, table, cls
        self.before, self._undoable = self._entries(), undoable

    def add(self, names: set[str]) -> None:
        assert self._names is not None
        new = self._table.keys() & names - self._names
        self.before |= {name: self._table[name] for name in new}
        self._names |= names

    def differs(self) -> bool:
        now, before = self._entries(), self.before
        return now.keys() != before.keys() or not _same(map(before.get, now), now.values())

    def changes(self) -> dict[object, Change]:
        now, changes = self._entries(), {}
        for name in now.keys() | self.before.keys() if self._undoable else ():
            old, new = self.before.get(name, UNSET), now.get(name, UNSET)
            if old is not new and not (old is UNSET and isinstance(new, ModuleType)):  # An import.
                changes[name] = _change(functools.partial(self._set, name), old, new)
        return changes

    def _entries(self) -> dict[str, Any]:
        keys = self._table.keys()
        names = keys - self._ignored if self._names is None else keys & self._names
        return {name: self._table[name] for name in names}

    def _set(self, name: str, value: object) -> None:
        if value is UNSET:
            delattr(self._cls, name) if self._cls else self._table.pop(name)
        else:
            setattr(self._cls, name, value) if self._cls else self._table.update({name: value})


class Watch:
    """Each place is compared with how it was when it was added. Call `start` before `changed`."""

    def __init__(self) -> None:
        self._places: dict[object, _Place] = {}
        self._objects: list[object] = []
        self._types: list[type] = []
        self._owners: list[object] = []
        self._their_dicts: list[dict[str, Any]] = []
        self._probes: list[Callable[[], object]] = []
        self._probed: list[object] = []

    def container(self, container: Any) -> None:
        """Watch a dict, list, set or deque."""
        if id(container) not in self._places:
            self._places[id(container)] = _Container(container)

    def names(self, table: dict[str, Any], names: set[str], undoable: bool = True) -> None:
        """Watch these names of a module, also those that it does not have yet."""
        key = id(table), undoable
        if isinstance(place := self._places.get(key), _Namespace):
            place.add(names)
        else:
            self._places[key] = _Namespace(table, set(names), None, undoable)

    def all_but(self, table: dict[str, Any], ignored: Collection[str]) -> None:
        self._places[id(table), None] = _Namespace(table, None, None, True, ignored)

    def members(self, owner: type | ModuleType, undoable: bool = True) -> None:
        if id(owner) not in self._places:
            cls = owner if isinstance(owner, type) else None
            # A class's `vars` is a proxy. The dict behind it has the stamp.
            table = gc.get_referents(vars(owner))[0] if cls else vars(owner)
            self._places[id(owner)] = _Namespace(table, None, cls, undoable)

    def has_container(self, container: object) -> bool:
        return id(container) in self._places

    def type_of(self, value: object) -> None:
        self._objects.append(value)
        self._types.append(type(value))

    def dict_of(self, value: object) -> None:
        """Watch which dict holds its attributes."""
        self._owners.append(value)
        self._their_dicts.append(vars(value))

    def variable(self, key: object, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        """Watch which object a function returns. `key` names the variable in any watch."""
        if key not in self._places:
            self._places[key] = _Place(read, write)

    def array(self, array: np.ndarray) -> None:
        self._places[id(array)] = _Array(array)

    def probe(self, read: Callable[[], object]) -> None:
        """Watch a function's result, which is compared with `==` and is not among the `changes`."""
        self._probes.append(read)
        self._probed.append(read())

    def start(self) -> None:
        self._empty: list[Collection[Any]] = []
        self._views: list[Collection[Any]] = []
        self._stamped: list[_Place] = []
        self._tests: list[Callable[[], bool]] = []
        variables = []
        for place in self._places.values():
            if isinstance(place, _Container) and _must_stay_empty(place):
                self._empty.append(place.container)
            elif place.stamped is not None and _stamps_work():
                self._stamped.append(place)
            elif isinstance(place, _Container) and not place.differs():
                self._views += _views(place.container)
            elif type(place) is _Place:
                variables.append(place)
            else:
                self._tests.append(place.differs)
        self._reads, self._values = [x.read for x in variables], [x.before for x in variables]
        self._dicts: list[Any] = [place.stamped for place in self._stamped]
        self._stamps: list[int | None] = [None] * len(self._dicts)
        self._bare: list[Any] = []
        self._items, self._lengths = list(chain(*self._views)), list(map(len, self._views))

    def changed(self) -> bool:
        return (
            any(self._empty)
            or list(map(type, self._objects)) != self._types
            or not _same(map(vars, self._owners), self._their_dicts)
            or list(map(len, self._views)) != self._lengths
            or not _same(chain.from_iterable(self._views), self._items)
            or any(map(operator.call, self._tests))
            or not _same(map(operator.call, self._reads), self._values)
            or list(map(operator.call, self._probes)) != self._probed
            or self._a_dict_changed()
        )

    def changes(self) -> dict[object, Change]:
        """Those that can be undone, by keys that are equal for the same place in any watch."""
        changed = [(key, place) for key, place in self._places.items() if place.differs()]
        return {(key, name): x for key, place in changed for name, x in place.changes().items()}

    def _a_dict_changed(self) -> bool:
        if any(self._bare):  # Since Python 3.12, `update` leaves no stamp on an empty dict.
            self._stamps = [None] * len(self._dicts)
        stamps: list[int | None] = list(map(dict_version, self._dicts))
        if stamps != self._stamps:
            written = compress(self._stamped, map(operator.ne, stamps, self._stamps))
            if any(place.differs() for place in written):
                return True
            self._stamps = stamps  # What was written has been put back, or does not matter.
            self._bare = list(filterfalse(None, self._dicts))
        return False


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


def _must_stay_empty(place: _Container) -> bool:
    return type(place.container) in (dict, OrderedDict, list, set) and not place.before


def _same(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return all(map(operator.is_, these, those))


def _change(write: Callable[[Any], object], old: object, new: object) -> Change:
    undo, redo = functools.partial(write, old), functools.partial(write, new)
    return Change(undo, redo, fills_cache=old is None or old is UNSET)


def _views(container: Any) -> list[Collection[Any]]:
    return [container, container.values()] if isinstance(container, Mapping) else [container]


def _pairs(contents: list[Any]) -> Iterable[tuple[Any, Any]]:
    half = len(contents) // 2
    return zip(contents[:half], contents[half:], strict=True)
