"""Describes an installed library's code: by its release, and by what has been patched into it."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from accel.guard import origins
from accel.guard.watch import Watch

# Models reach operators through these, so a patch to one changes every model.
_ALWAYS_USED = (torch, torch.nn.functional, torch.Tensor)


class LibraryCode:
    def __init__(self, watch: Watch, describe: Callable[[Any], object]) -> None:
        self._watch, self._describe = watch, describe
        self._scanned: set[str] = set()
        self._helpers: set[str] = set()

    def of_class(self, cls: type) -> object:
        home = cls.__module__
        return self._of_module(home), self._patches(vars(cls), home, (bool, int, float, str))

    def of_module(self, module: types.ModuleType) -> object:
        return self._of_module(module.__name__)

    def remainder(self) -> object:
        """PyTorch's operators, and the modules that the ones described import functions from."""
        described = [self._patches(vars(each), "torch", ()) for each in _ALWAYS_USED]
        return described, list(map(self._of_module, sorted(self._helpers)))

    def _of_module(self, name: str) -> object:
        module = sys.modules.get(name)
        # Packages are left out, since they gain names as their parts are imported.
        fixed = module is None or hasattr(module, "__path__") or origins.is_standard(name)
        if fixed or name in self._scanned:
            return name, origins.release(name)
        self._scanned.add(name)
        return name, origins.release(name), self._patches(vars(module), name, (bool, int, float))

    def _patches(self, namespace: Mapping[str, Any], home: str, settings: tuple) -> object:
        """The functions that the library did not put in a namespace, and its public settings."""
        self._watch.namespace(namespace)
        settings = () if origins.is_platform(home) else settings
        found = []
        for name, member in sorted(namespace.items()):
            if type(member) in settings and not name.startswith("_"):
                found.append((name, member))
            elif (patch := self._patch(name, member, home)) is not None:
                found.append((name, patch))
        return found

    def _patch(self, name: str, member: Any, home: str) -> object:
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        kind = type(member)
        if kind is types.FunctionType:
            origin = member.__globals__.get("__name__", "")
            if not origins.is_library(origin):
                return self._describe(member)
            if origins.is_platform(origin):  # Unless it is `F.silu = F.elu`, say.
                renamed = member.__name__ != name and not name.startswith("_")
                return member.__qualname__ if renamed else None
            if origin.partition(".")[0] != home.partition(".")[0] or member.__name__ != name:
                return member.__qualname__, origins.release(origin)
            self._helpers.add(origin)
        elif kind is types.BuiltinFunctionType:
            return member.__name__ if member.__name__ != name else None
        elif kind is types.MethodType:
            is_users = not origins.is_library(member.__func__.__module__ or "builtins")
            return self._describe(member) if is_users else None
        elif kind is functools.partial or (
            callable(member)
            and not origins.is_library((member if issubclass(kind, type) else kind).__module__)
        ):
            return self._describe(member)
        return None
