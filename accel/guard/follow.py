"""Follows a call's `Reads` into the classes, modules and functions that its values lead to.

A function that ran is opened: its bytecode, closure and defaults are described. An attribute is
looked up on every class and module that has been met, since it is not known which a line meant.
"""

from __future__ import annotations

import builtins
import functools
import gc
import hashlib
import inspect
import os
import sys
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import torch

from accel.guard import ambient, origins
from accel.guard.reads import ANY, Reads
from accel.guard.state import NATIVE_CALLABLES, Describer, Memoised, is_local, name_of
from accel.guard.watch import UNSET

# Models reach operators through these, so a patch to one changes every model.
_OPERATORS = (torch, torch.nn.functional)
# transformers copies a class attribute here whenever any model is made.
_BOOKKEEPING = {"_CAN_RECORD_REGISTRY"}
_METHODS = (types.FunctionType, staticmethod, classmethod, property, functools.cached_property)


class Follower:
    """`facts` describes all that has been reached, and the describer watches it."""

    def __init__(self, earlier: Describer) -> None:
        self.describer, self.reads = Describer(earlier), Reads()
        self.facts: list[object] = []
        self.opened: set[int] = set()  # Code objects, by `id`.
        self.memos: dict[int, list[Any]] = {}  # Each `lru_cache`, by the `id` of the code under it.
        self.has_patched_operators = False
        self._watch, self._met = self.describer.watch, 0
        self._owners: list[Any] = []
        self._waiting: dict[tuple[str, str], list[types.FunctionType]] = defaultdict(list)
        self._scopes: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
        self.describer.describe((*_OPERATORS, torch.Tensor))

    def follow(self, reads: Reads) -> None:
        new = self.reads.add(reads)
        for name in sorted(new.environment):
            self._probe(name, functools.partial(os.environ.get, name))
        for name in sorted(new.loggers):
            self._probe(name, functools.partial(ambient.log_level, name))
        for name in sorted(new.attributes & ambient.SWITCHES.keys()):
            self._probe(name, ambient.SWITCHES[name])
        self._look_up(sys.modules, new.imports)
        for name in sorted(new.imports - sys.modules.keys()):  # It may have been installed since.
            self.facts.append(name.isidentifier() and find_spec(name) is not None)
            self._watch.probe(lambda: tuple(sys.path))
        for home, name in sorted(new.globals):
            for scope in self._scopes[home].values():
                self._look_up(scope, {name})
        if new.globals:  # One that its module lacks is looked up here.
            self._attributes(builtins, {name for _, name in new.globals} - {ANY})
        if new.attributes:
            for owner in self._owners:
                self._attributes(owner, new.attributes)
        for ran in sorted(new.functions):
            for function in self._waiting.pop(ran, ()):
                self._open(function)
        code = self.describer.code
        while self._met < len(code):
            self._met += 1
            self._meet(code[self._met - 1])

    def _meet(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            name = name_of(value)
            is_wrapper = origins.is_platform(name[0]) and is_local(value)
            if name in self.reads.functions or is_wrapper:
                self._open(value)
            else:
                self._waiting[name].append(value)
                if not origins.is_library(name[0]):
                    self._add_owner(value)  # It may hold settings, though it never runs.
        elif isinstance(value, Memoised):
            self._memo(value)
        else:
            if isinstance(value, type):
                self._class(value)
            elif value in _OPERATORS:
                self._patches(value)
            self._add_owner(value)

    def _add_owner(self, owner: Any) -> None:
        self._owners.append(owner)
        self._attributes(owner, self.reads.attributes)

    def _class(self, cls: type) -> None:
        bases = self.describer.describe((type(cls), *cls.__bases__))
        if cls.__flags__ & _IMMUTABLE:
            return
        if origins.is_platform(cls.__module__):
            self._patches(cls)
            return
        self._watch.members(cls)
        # PyTorch and Python call some methods by names that no observed line shows.
        methods = {name: each for name, each in vars(cls).items() if isinstance(each, _METHODS)}
        inherited = [vars(base) for base in cls.__mro__ if origins.is_platform(base.__module__)]
        unseen = [n for n in methods if n.startswith("__") or any(n in each for each in inherited)]
        self._note((bases, sorted(methods)), {name: methods[name] for name in unseen})

    def _patches(self, owner: Any) -> None:
        """What has been put in the place of the platform's own functions."""
        self._watch.members(owner, undoable=False)  # A tracer has patches of its own.
        members = vars(owner).items()
        if patches := {n: each for n, each in members if callable(each) and not _is_own(n, each)}:
            self._note(name_of(owner), patches)
            functions = (each for each in patches.values() if inspect.isfunction(each))
            self.has_patched_operators |= owner in (*_OPERATORS, torch.Tensor) and any(
                not origins.is_platform(name_of(each)[0]) for each in functions
            )

    def _attributes(self, owner: Any, names: set[str]) -> None:
        table, home = vars(owner), name_of(owner)[0]
        if ANY in names and not origins.is_library(home):
            names = names | {name for name in table if not name.startswith(("__", "_abc_"))}
            self._watch.probe(table.__len__)  # The computed name may be one that it lacks.
        found = {name: table[name] for name in table.keys() & names}
        if origins.is_platform(home):
            own = [name for name, each in found.items() if name[0] == "_" or _is_own(name, each)]
            for member in map(found.pop, own):  # It adds no fact, but may lead to a patch.
                if isinstance(member, type | types.ModuleType):
                    self.describer.describe(member)
        if not isinstance(owner, type):
            self._watch.names(table, names, undoable=not origins.is_platform(home))
            if data := {name for name, each in found.items() if not callable(each)}:
                self._watch.names(table, data)
        if found:
            self._note(name_of(owner), found)

    def _open(self, function: Any) -> None:
        home, describe = name_of(function)[0], self.describer.describe
        held = []
        for cell in function.__closure__ or ():
            read = functools.partial(_in_cell, cell)
            self._watch.variable(id(cell), read, functools.partial(_set_cell, cell))
            held.append(describe(read()))
        if origins.is_platform(home):
            self.facts.append(held)
            return
        # Notebooks that reload code replace a function's insides and keep the object.
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            read = functools.partial(getattr, function, part)
            self._watch.variable((function, part), read, functools.partial(setattr, function, part))
        codes = list(_nested(function.__code__))
        self.opened.update(map(id, codes))
        defaults = describe((function.__defaults__, function.__kwdefaults__))
        self.facts.append((describe(function), list(map(_instructions, codes)), defaults, held))
        self._add_owner(function)
        if id(scope := function.__globals__) not in self._scopes[home]:
            self._scopes[home][id(scope)] = scope
            self._look_up(scope, {name for where, name in self.reads.globals if where == home})

    def _memo(self, memo: Any) -> None:
        """An `lru_cache` may gain entries, but must keep those that the call may have used."""
        function = memo.__wrapped__
        if code := getattr(function, "__code__", None):
            if memo.cache_info().maxsize != 0:
                self.memos.setdefault(id(code), []).append(memo)
        elif not origins.is_standard(origins.package_of(function)):  # No hook sees it miss.
            self.describer.problem = "it uses an lru_cache over what is not a Python function"
        entries = _entries(memo)
        known = set(map(id, entries))
        self._watch.probe(lambda: bool(entries) and known <= set(map(id, _entries(memo))))
        self.facts.append(self.describer.describe((function, *entries)))

    def _look_up(self, table: dict[str, Any], names: set[str]) -> None:
        if ANY in names:
            names = names | {name for name in table if not name.startswith("__")}
            self._watch.probe(table.__len__)
        if names := names - _BOOKKEEPING:
            self._watch.names(table, names)
            self._note(None, {name: table[name] for name in table.keys() & names})

    def _probe(self, name: str, read: Any) -> None:
        self._watch.probe(read)
        self.facts.append((name, read()))

    def _note(self, owner: object, members: Mapping[str, Any]) -> None:
        describe = self.describer.describe
        self.facts.append((owner, [(name, describe(members[name])) for name in sorted(members)]))


_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # Since Python 3.15.


def _is_own(name: str, member: Any) -> bool:
    """Whether a member of one of the platform's namespaces is code that the platform put there."""
    cls = type(member)
    if cls is _LAZY_IMPORT:
        return True
    if issubclass(cls, (types.FunctionType, *NATIVE_CALLABLES)):
        homes = [getattr(member, "__module__", None) or "builtins"]
        if cls is types.FunctionType:
            homes.append(name_of(member)[0])
        is_renamed = member.__name__ != name and name[0] != "_"  # As by `F.silu = F.elu`.
        return all(map(origins.is_platform, homes)) and not is_renamed
    if issubclass(cls, type | types.ModuleType):
        return origins.is_platform(name_of(member)[0])
    if issubclass(cls, types.MethodType | functools.partial):
        return False
    return (callable(member) or hasattr(cls, "__get__")) and origins.is_platform(cls.__module__)


def _entries(memo: Any) -> list[Any]:
    """The keys and results in an `lru_cache`, which only the garbage collector can list."""
    entries = []
    for held in gc.get_referents(memo):
        if type(held) is dict and held is not vars(memo):
            entries += [each for pair in held.items() for each in pair if not _is_link(each)]
        elif not (held is vars(memo) or held is memo.__wrapped__ or isinstance(held, type)):
            entries.append(held)
    return entries if memo.cache_info().currsize else []


def _is_link(value: object) -> bool:
    return type(value).__name__ == "_lru_list_elem"


def _in_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def _set_cell(cell: types.CellType, value: object) -> None:
    if value is UNSET:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _instructions(code: types.CodeType) -> str:
    """Names the code that is loaded, which after an upgrade is not the code in its file."""
    constants = [
        sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)
        for constant in code.co_consts
        if not isinstance(constant, types.CodeType)
    ]
    names = code.co_names, code.co_varnames, code.co_freevars
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_flags
    parts = code.co_code, code.co_exceptiontable, constants, names, signature, sys.version_info[:2]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
