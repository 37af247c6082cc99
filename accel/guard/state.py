"""Describes the Python values and code that a component's result depends on, and watches them.

A description is the same in every process, so it can be part of a key. A library's code is named
by its release, with whatever has been patched into it. The user's own code is described in full,
with the globals and closures that it reads.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import logging
import pathlib
import re
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from accel.errors import UnsupportedError
from accel.guard import modules, origins
from accel.guard.versions import require_plain, version
from accel.guard.watch import Watch

_ATOMS = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, slice, range),
    *(enum.Enum, pathlib.PurePath, re.Pattern, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket, types.GenericAlias),
)
_NATIVE_CALLABLES = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    np.ufunc,
)
_ROUTINES = (types.FunctionType, types.MethodType, functools.partial, *_NATIVE_CALLABLES)
_DESCRIPTORS = (staticmethod, classmethod, property, functools.cached_property)
# Where a checkpoint came from does not change what it computes.
_PROVENANCE = frozenset(
    {"_name_or_path", "_use_default_values", "_diffusers_version", "_commit_hash"}
    | {"_class_name", "transformers_version", "architectures"}
)
_RUNS_IN_A_CALL = ("__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__enter__")
_HEAP_TYPE = 1 << 9


class Describer:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._seen: dict[int, tuple[int, object]] = {}
        self.constants: list[torch.Tensor] = []

    def describe(self, value: Any) -> object:
        if isinstance(value, _ATOMS):
            return repr(value)
        if isinstance(value, tuple):
            return (getattr(value, "_fields", "tuple"), *map(self.describe, value))
        if isinstance(value, logging.Logger):
            return None
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._describe_new(value)

    def _describe_new(self, value: Any) -> object:
        match value:
            case torch.Tensor():
                # Only a module's own tensors are run-time weights. Others become constants.
                require_plain(value, "a tensor that it uses")
                self.constants.append(value)
                self._watch.probe(lambda: version(value))
                return repr(version(value))
            case np.ndarray() if not value.dtype.hasobject:
                self._watch.probe(value.tobytes)
                return value.shape, repr(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
            case nn.Module():
                return self._module(value)
            case dict():
                self._watch.container(value)
                extra = self._instance(value) if hasattr(value, "__dict__") else None
                return extra, self._items(value)
            case list() | deque():
                self._watch.container(value)
                return list(map(self.describe, value))
            case set() | frozenset():
                self._watch.container(value)
                return sorted(repr(self.describe(item)) for item in value)
            case type():
                return self._class(value)
            case types.ModuleType():
                return self._python_module(value)
        if isinstance(value, _ROUTINES + _DESCRIPTORS):
            return self._callable(value)
        if _is_plain_object(value):
            return self._instance(value)
        raise UnsupportedError(
            f"it uses a {type(value).__module__}.{type(value).__qualname__}, whose changes accel "
            "cannot see"
        )

    def _items(self, mapping: Mapping[Any, Any]) -> object:
        items = mapping.items()
        return [(self.describe(k), self.describe(v)) for k, v in items if k not in _PROVENANCE]

    def _instance(self, value: object) -> object:
        self._watch.type_of(value)
        self._watch.container(vars(value))
        return self.describe(type(value)), self._items(dict(sorted(vars(value).items())))

    def _module(self, module: nn.Module) -> object:
        """A module that is reached some other way than as a registered child."""
        modules.watch_module(self._watch, module)
        modules.require_unhooked(module, f"a {type(module).__name__} that it uses")
        parts = modules.attributes(module), module._parameters, module._buffers, module._modules
        return self.describe(type(module)), *map(self._items, parts)

    def _class(self, cls: type) -> object:
        bases = list(map(self.describe, cls.__bases__))
        name = f"{cls.__module__}.{cls.__qualname__}"
        if origins.is_library(cls.__module__):
            home = self.describe(sys.modules.get(cls.__module__))
            return name, bases, home, self._patches(vars(cls), cls.__module__)
        self._watch.namespace(vars(cls))
        members = {
            key: member
            for key, member in vars(cls).items()
            if (key in _RUNS_IN_A_CALL or not key.startswith(("__", "_abc_")))
            and (isinstance(member, property) or not inspect.isdatadescriptor(member))
        }
        return name, bases, self._items(members)

    def _python_module(self, module: types.ModuleType) -> object:
        name = module.__name__
        if not origins.is_library(name):
            return name  # What is read from it is followed by name, in `_globals`.
        # Packages are left out, since they gain names as their parts are imported.
        patchable = (
            not hasattr(module, "__path__")
            and name.partition(".")[0] not in sys.stdlib_module_names
        )
        return name, origins.release(name), self._patches(vars(module), name) if patchable else None

    def _patches(self, namespace: Mapping[str, Any], module_name: str) -> object:
        """The functions in a library's class or module that the library did not put there."""
        self._watch.namespace(namespace)
        patches = []
        for name, member in sorted(namespace.items()):
            function = (
                getattr(member, "__func__", member) if type(member) in _DESCRIPTORS else member
            )
            if type(function) is types.FunctionType:
                home = function.__globals__.get("__name__", "")
                if not origins.is_library(home):
                    patches.append((name, self.describe(function)))
                elif function.__name__ != name or not _belongs(home, module_name):
                    patches.append((name, (function.__qualname__, origins.release(home))))
            elif type(function) is types.BuiltinFunctionType:
                if function.__name__ != name:
                    patches.append((name, function.__name__))
            elif type(function) in (functools.partial, types.MethodType):
                patches.append((name, self._patched_in(function)))
            elif callable(function) and not origins.is_library(type(function).__module__):
                patches.append((name, self.describe(function)))
        return patches

    def _patched_in(self, routine: Any) -> object:
        inner = routine.func if isinstance(routine, functools.partial) else routine.__func__
        if isinstance(routine, functools.partial) or not origins.is_library(inner.__module__):
            return self.describe(routine)
        return inner.__qualname__

    def _callable(self, value: Any) -> object:
        match value:
            case types.FunctionType():
                return self._function(value)
            case types.MethodType():
                return self.describe((value.__func__, value.__self__))
            case functools.partial():
                return self.describe((value.func, value.args, value.keywords))
            case staticmethod() | classmethod():
                return self.describe(value.__func__)
            case property():
                return self.describe(value.fget)
            case functools.cached_property():
                return self.describe(value.func)
        owner = getattr(value, "__self__", None)
        bound = isinstance(owner, dict | list | set | deque | torch.Tensor | np.ndarray)
        return origins.package_of(value), value.__name__, self.describe(owner) if bound else None

    def _function(self, function: types.FunctionType) -> object:
        home = function.__globals__.get("__name__", "")
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        for cell in cells:
            self._watch.cell(cell)
        closure = self.describe(tuple(cell.cell_contents for cell in cells))
        if origins.is_library(home):
            return home, function.__qualname__, origins.release(home), closure
        # Notebooks that reload code replace a function's insides and keep the object.
        self._watch.probe(lambda: (function.__code__, id(function.__defaults__)))
        codes = list(_nested(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        return (
            list(map(_instructions, codes)),
            self.describe((function.__defaults__, function.__kwdefaults__, vars(function))),
            closure,
            self._globals(function.__globals__, names, set()),
        )

    def _globals(self, namespace: dict[str, Any], names: list[str], visited: set[int]) -> object:
        visited.add(id(namespace))
        found = []
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            self._watch.variable(namespace, name)
            found.append((name, self.describe(value)))
            if (
                isinstance(value, types.ModuleType)
                and not origins.is_library(value.__name__)
                and id(vars(value)) not in visited
            ):
                found.append((name, self._globals(vars(value), names, visited)))
        return found


def _belongs(home: str, module_name: str) -> bool:
    return origins.is_platform(home) or home.partition(".")[0] == module_name.partition(".")[0]


def _is_plain_object(value: object) -> bool:
    """Whether all of its state is in its `__dict__`."""
    return hasattr(value, "__dict__") and all(
        cls is types.SimpleNamespace
        or (
            cls.__flags__ & _HEAP_TYPE
            and "__module__" in vars(cls)
            and not vars(cls).get("__slots__")
        )
        for cls in type(value).__mro__[:-1]
    )


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _instructions(code: types.CodeType) -> object:
    constants = [
        sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)
        for constant in code.co_consts
        if not isinstance(constant, types.CodeType)
    ]
    return code.co_code.hex(), constants, code.co_names, code.co_varnames, sys.version_info[:2]
