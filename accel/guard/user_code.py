"""Describes the user's own code in full, with the globals that it reads.

A method, or a name in one of the user's modules, is followed only if code that can run mentions it.
So a class's training loop does not tie its `forward` to the script's data and log files.
"""

from __future__ import annotations

import dis
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from accel.errors import UnsupportedError
from accel.guard import origins
from accel.guard.watch import Watch

_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_IN_A_CALL = (
    *("__del__", "__init_subclass__", "__repr__", "__str__"),
    *("__getstate__", "__setstate__", "__reduce__", "__deepcopy__"),
)


class UserCode:
    def __init__(self, watch: Watch, describe: Callable[[Any], object]) -> None:
        self._watch, self._describe = watch, describe
        self._mentioned = {"forward"}
        self._waiting: list[tuple[Mapping[str, Any], str]] = []

    def of_function(self, function: types.FunctionType) -> object:
        # Notebooks that reload code replace a function's insides and keep the object.
        self._watch.probe(lambda: (function.__code__, id(function.__defaults__)))
        codes = list(_nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        if "random" in names:
            raise UnsupportedError(f"{function.__qualname__} draws random numbers")
        self._mentioned |= names
        read = sorted(_globals_read(codes) & function.__globals__.keys())
        return (
            list(map(_instructions, codes)),
            self._describe((function.__defaults__, function.__kwdefaults__, vars(function))),
            [self._global(function.__globals__, name) for name in read],
            self._environment(codes) if names & {"environ", "getenv"} else None,
        )

    def of_class(self, cls: type) -> object:
        self._watch.namespace(vars(cls))
        inherited = {
            name
            for base in cls.__mro__
            if origins.is_library(base.__module__)
            for name in vars(base)
        }
        described = []
        for name, member in vars(cls).items():
            special = name.startswith(("__", "_abc_"))
            if not (inspect.isroutine(member) or isinstance(member, property)):
                if not special and not inspect.isdatadescriptor(member):
                    described.append((name, self._describe(member)))
            elif name in _CONSTRUCTORS + _NEVER_IN_A_CALL or not (special or name in inherited):
                self._waiting.append((vars(cls), name))
                if inspect.isfunction(member):  # A library may call it by a name that we never see.
                    described.append((name, list(map(_instructions, _nested(member.__code__)))))
            else:
                described.append((name, self._describe(member)))
        return described

    def of_module(self, module: types.ModuleType) -> object:
        self._waiting += [(vars(module), name) for name in vars(module) if name[:2] != "__"]
        return module.__name__

    def remainder(self) -> object:
        """Follow what has been mentioned, and what that mentions in turn."""
        described = []
        while ready := [each for each in self._waiting if self._can_run(each[1])]:
            self._waiting = [each for each in self._waiting if not self._can_run(each[1])]
            for namespace, name in ready:
                if isinstance(namespace, dict):
                    self._watch.variable(namespace, name)
                described.append((name, self._describe(namespace[name])))
        return described

    def _can_run(self, name: str) -> bool:
        if name.startswith("__"):
            return False
        return name in self._mentioned or "getattr" in self._mentioned

    def _global(self, namespace: dict[str, Any], name: str) -> object:
        value = namespace[name]
        self._watch.variable(namespace, name)
        constructors = []
        if isinstance(value, type) and not issubclass(value, nn.Module | tuple):
            own = [cls for cls in value.__mro__ if not origins.is_library(cls.__module__)]
            constructors = [vars(cls).get(name) for cls in own for name in _CONSTRUCTORS]
        return name, self._describe((value, *constructors))

    def _environment(self, codes: list[types.CodeType]) -> object:
        texts = [each for code in codes for each in code.co_consts if isinstance(each, str)]
        names = list(filter(str.isidentifier, texts))
        self._watch.probe(lambda: list(map(os.environ.get, names)))
        return list(map(os.environ.get, names))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _globals_read(codes: list[types.CodeType]) -> set[str]:
    return {
        instruction.argval
        for code in codes
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME"))
    }


def _instructions(code: types.CodeType) -> object:
    constants = [
        sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)
        for constant in code.co_consts
        if not isinstance(constant, types.CodeType)
    ]
    return code.co_code.hex(), constants, code.co_names, code.co_varnames, sys.version_info[:2]
