"""Describes the Python values that a component's result depends on, and watches them.

A description is the same in every process, so it can be part of a key.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import logging
import pathlib
import random
import re
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from accel.errors import UnsupportedError
from accel.guard import modules, origins
from accel.guard.library_code import LibraryCode
from accel.guard.user_code import UserCode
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
_UNREPEATABLE = ("random", "numpy.random", "secrets", "time", "datetime")
_STATEFUL = (dict, list, set, deque, torch.Tensor, np.ndarray, random.Random, np.random.RandomState)


class Describer:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._seen: dict[int, tuple[int, object]] = {}
        self._library, self._user = (
            LibraryCode(watch, self.describe),
            UserCode(watch, self.describe),
        )
        self.constants: list[torch.Tensor] = []

    def remainder(self) -> object:
        """Describe the code that the values described so far can reach. Call it last."""
        return self._user.remainder(), self._library.remainder(), self._user.remainder()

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
        code = self._library if origins.is_library(cls.__module__) else self._user
        bases = list(map(self.describe, cls.__bases__))
        return cls.__module__, cls.__qualname__, bases, code.of_class(cls)

    def _python_module(self, module: types.ModuleType) -> object:
        if module.__name__ in _UNREPEATABLE:
            raise UnsupportedError(f"it uses {module.__name__}, whose results differ on each call")
        return (self._library if origins.is_library(module.__name__) else self._user).of_module(
            module
        )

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
        bound = isinstance(owner, _STATEFUL) or origins.package_of(value) in _UNREPEATABLE
        return origins.package_of(value), value.__name__, self.describe(owner) if bound else None

    def _function(self, function: types.FunctionType) -> object:
        home = function.__globals__.get("__name__", "")
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        for cell in cells:
            self._watch.cell(cell)
        closure = self.describe(tuple(cell.cell_contents for cell in cells))
        if origins.is_library(home):
            return home, function.__qualname__, origins.release(home), closure
        return self._user.of_function(function), closure


class _Plain:
    """As large as an object with no slots and no native state."""


def _is_plain_object(value: object) -> bool:
    """Whether all of its state is in its `__dict__`."""
    largest = max(_Plain.__basicsize__, types.SimpleNamespace.__basicsize__)
    return hasattr(value, "__dict__") and type(value).__basicsize__ <= largest
