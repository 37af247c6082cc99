"""Describes the Python values that a component's result depends on, and watches them.

A description is the same in every process, so it can be part of a key. Classes, Python modules and
functions are only named and listed: `follow.py` looks into those that a call really uses.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import hashlib
import inspect
import logging
import operator
import os
import pathlib
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from accel.errors import UnsupportedError
from accel.guard import modules, origins
from accel.guard.versions import require_plain
from accel.guard.watch import UNSET, Change, Watch

_ATOMS = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, bool, int, float, complex),
    *(str, bytes, slice, range, enum.Enum, pathlib.PurePath, re.Pattern, decimal.Decimal),
    *(np.generic, np.dtype, types.GenericAlias, types.UnionType, operator.attrgetter),
    *(operator.itemgetter, torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(datetime.date, datetime.time, datetime.timedelta),
    *(torch.finfo, torch.iinfo, torch._ops.OpOverload, torch._ops.OpOverloadPacket),
)
_MOST_COMMON = frozenset({types.NoneType, bool, int, float, str})
# Nothing in these changes what a call computes.
_INERT = (
    *(logging.Logger, type(threading.Lock()), type(threading.RLock())),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, type(torch.ops)),
    type(Change.undo),  # A named tuple's field.
)
_INERT_MODULES = ("typing", "torch._library")
NATIVE_CALLABLES = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MethodWrapperType, types.ClassMethodDescriptorType, np.ufunc, type(np.sum)),
)
# The attributes that hold all there is to each of these.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    dataclasses.Field: ("name", "default", "default_factory"),
    # As decorators, these two also keep what they need to undo themselves.
    contextlib._GeneratorContextManager: ("func", "args", "kwds"),
    torch.autocast: ("device", "fast_dtype", "_enabled"),
}
Memoised = type(functools.cache(len))
# Python 3.15 adds these.
_FROZEN_DICT, _SENTINEL = getattr(builtins, "frozendict", None), getattr(builtins, "sentinel", None)
# Where a checkpoint came from does not change what it computes.
_PROVENANCE = frozenset(
    {"_name_or_path", "_use_default_values", "_diffusers_version", "_commit_hash"}
    | {"_class_name", "transformers_version", "architectures", "_is_hf_initialized"}
    | {"_original_object_hash"}
)


class Describer:
    """It goes on after a value that it cannot follow, and keeps the first such `problem`."""

    def __init__(self, earlier: Describer | None = None) -> None:
        """What `earlier` has described is neither described nor watched again."""
        self.watch = Watch()
        self.problem: str | None = None
        self.has_arrays: bool = bool(earlier and earlier.has_arrays)
        self.tensors: list[torch.Tensor] = list(earlier.tensors) if earlier else []
        self.code: list[Any] = list(earlier.code) if earlier else []
        self.bound_natives: list[Any] = list(earlier.bound_natives) if earlier else []
        self._seen: dict[int, tuple[object, object]] = dict(earlier._seen) if earlier else {}
        self._count: int = earlier._count if earlier else 0

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def describe(self, value: Any) -> object:
        cls = type(value)
        if cls in _MOST_COMMON:
            return repr(value)
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if issubclass(cls, _ATOMS):
            return self._atom(value, cls)
        if issubclass(cls, tuple):
            extra = self.attributes(value) if cls.__dictoffset__ else None
            return self.describe(cls), extra, *map(self.describe, tuple.__iter__(value))
        if issubclass(cls, _INERT) or value is os.environ or value is sys.modules:
            return None  # A call's observer notes each variable and module that it looks up.
        if issubclass(cls, (type, types.ModuleType, types.FunctionType, Memoised)):
            return self._name(value)
        if issubclass(cls, NATIVE_CALLABLES):
            return self._native(value)
        self._number(value)
        try:
            return self._contents(value, cls)
        except UnsupportedError as error:
            self.problem = self.problem or str(error)
            return None

    def items(self, mapping: Mapping[Any, Any]) -> object:
        items = list(mapping.items())
        return [(self.describe(k), self.describe(v)) for k, v in items if k not in _PROVENANCE]

    def attributes(self, value: object) -> object:
        self.watch.container(vars(value))
        return self.items(dict(sorted(vars(value).items())))

    def _number(self, value: object) -> int:
        """Tells one object that is met twice from two equal ones."""
        self._count += 1
        self._seen[id(value)] = self._count, value
        return self._count

    def _atom(self, value: Any, cls: type) -> object:
        """A member of an enum, or an instance of a subclass of `float`, may have attributes too."""
        if not cls.__dictoffset__ or origins.is_library(cls.__module__):
            return repr(value), self.describe(cls)
        self._number(value)
        text = None if issubclass(cls, enum.Enum) else repr(value)  # It may show an address.
        return text, self.describe(cls), self.attributes(value)

    def _name(self, value: Any) -> object:
        home, name = name_of(value)
        self.code.append(value)
        if not origins.is_platform(home) or is_local(value):
            return home, name, self._number(value)
        # Which of these a process meets depends on what it has imported.
        self._seen[id(value)] = (home, name), value
        return home, name

    def _native(self, function: Any) -> object:
        owner = getattr(function, "__self__", None)
        is_bound = not isinstance(owner, types.ModuleType) and type(owner).__name__ != "PyCapsule"
        if origins.package_of(function) == "torch":
            is_bound = isinstance(owner, torch.Tensor | torch.Generator)
        return function.__name__, self.describe(owner) if is_bound else None

    def _contents(self, value: Any, cls: Any) -> object:
        if issubclass(cls, functools.partial) and type(value.func) is types.BuiltinFunctionType:
            self.bound_natives.append(value.func)
        if parts := next((_PARTS[base] for base in cls.__mro__ if base in _PARTS), None):
            return self.describe(tuple(getattr(value, part, None) for part in parts))
        if issubclass(cls, torch.Tensor):
            return self._tensor(value)
        if issubclass(cls, np.ndarray) and not value.dtype.hasobject:
            self.has_arrays = True
            self.watch.array(value)
            return value.shape, repr(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
        if issubclass(cls, nn.Module):
            return self._module(value)
        if issubclass(cls, (dict, list, deque, bytearray, set, frozenset)):
            return self._container(value)
        if cls is _FROZEN_DICT:
            return self.describe(cls), self.items(value)
        if cls is types.MappingProxyType:
            return self.describe(gc.get_referents(value)[0])
        if issubclass(cls, weakref.ref):
            return self.describe(value())
        if cls is contextvars.ContextVar:
            # A trace has a context of its own, so there is never anything to undo.
            self.watch.variable(id(value), functools.partial(_current, value), lambda old: None)
            return value.name, self.describe(_current(value))
        if issubclass(cls, threading.local):  # Each thread has a dict of its own.
            own = vars(value)
            self.watch.probe(lambda: vars(value) is own or bool(own or vars(value)))
            return self.describe(cls), self.attributes(value)
        if cls.__module__.startswith(_INERT_MODULES):
            return cls.__name__, getattr(value, "_name", None)
        if cls is _SENTINEL or hasattr(cls, "__entries"):  # A C++ enum, such as `SDPBackend`.
            return repr(value)
        if (slots := _slots(cls)) is not None:
            return self._instance(value, slots)
        if str(getattr(value, "__module__", "")).startswith("numpy.random"):
            raise UnsupportedError("it draws random numbers")
        raise UnsupportedError(
            f"it uses a {cls.__module__}.{cls.__qualname__}, whose changes accel cannot see"
        )

    def _tensor(self, tensor: torch.Tensor) -> object:
        """Its values are left out. Like a weight's, they arrive with each call."""
        require_plain(tensor, "a tensor that it uses")
        self.tensors.append(tensor)
        self.watch.probe(lambda: (tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
        return tensor.shape, tensor.stride(), str(tensor.dtype), self.attributes(tensor)

    def _container(self, value: Any) -> object:
        self.watch.container(value)
        extra = self.attributes(value) if hasattr(value, "__dict__") else None
        if isinstance(value, dict):
            contents = self.items(value), self.describe(getattr(value, "default_factory", None))
            return self.describe(type(value)), extra, contents
        is_set = isinstance(value, set | frozenset)
        items = list(map(self.describe, sorted(value, key=_order) if is_set else list(value)))
        return self.describe(type(value)), extra, sorted(map(repr, items)) if is_set else items

    def _instance(self, value: object, slots: list[Any]) -> object:
        self.watch.type_of(value)
        held = []
        for slot in slots:
            read = functools.partial(_in_slot, slot, value)
            self.watch.variable((id(value), slot), read, functools.partial(_set_slot, slot, value))
            held.append(self.describe(read()))
        attributes = None
        if type(value).__dictoffset__:
            replace = functools.partial(object.__setattr__, value, "__dict__")
            self.watch.variable((id(value), "__dict__"), functools.partial(vars, value), replace)
            attributes = self.attributes(value)
        return self.describe(type(value)), attributes, held

    def _module(self, module: nn.Module) -> object:
        """A module that is reached some other way than as a registered child."""
        modules.watch_module(self.watch, module)
        modules.require_unhooked(module, f"a {type(module).__name__} that it uses")
        parts = modules.attributes(module), module._parameters, module._buffers, module._modules
        return self.describe(type(module)), *map(self.items, parts)


def name_of(value: Any) -> tuple[str, str]:
    """The module and qualified name of a class, function or module, whatever `wraps` says."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__")), value.__code__.co_qualname
    if isinstance(value, types.ModuleType):
        return str(vars(value).get("__name__")), ""
    return str(value.__module__), getattr(value, "__qualname__", "")


def is_local(value: Any) -> bool:
    """Whether a call made it, as a decorator makes a wrapper. torch 2.16 renames its wrappers."""
    if isinstance(value, types.FunctionType):
        return bool(value.__code__.co_flags & inspect.CO_NESTED)
    return "<locals>" in name_of(value)[1]


def _order(value: Any) -> str:
    """Objects are numbered as they are met, and a set's own order differs between processes."""
    if isinstance(value, type | types.FunctionType):
        return repr(name_of(value))
    return repr(value) if isinstance(value, _ATOMS) else type(value).__name__


def _current(variable: contextvars.ContextVar) -> object:
    try:
        return variable.get()
    except LookupError:
        return UNSET


def _in_slot(slot: Any, value: object) -> object:
    try:
        return slot.__get__(value)
    except AttributeError:
        return UNSET


def _set_slot(slot: Any, value: object, held: object) -> None:
    slot.__delete__(value) if held is UNSET else slot.__set__(value, held)


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[Any] | None:
    """None unless its slots and its `__dict__` hold all of an instance's state."""
    declaring = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = (member for base in declaring for member in vars(base).values())
    slots = [member for member in members if isinstance(member, types.MemberDescriptorType)]
    # Newer versions of Python keep the dict and the weak references outside the object.
    pointers = len(slots) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    is_python = cls is object or declaring or cls.__dictoffset__
    return slots if is_python and cls.__basicsize__ <= object.__basicsize__ + 8 * pointers else None
