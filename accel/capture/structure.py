"""Splits nested arguments or results into leaves and a structure that can be stored as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accel.capture.kv_caches import is_cache_class
from accel.errors import UnsupportedError

Structure = tuple[Any, ...]
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format)
_BUILTINS = {cls: f"builtins:{cls.__name__}" for cls in (tuple, list, dict)}


class Flattener:
    """Collects `leaves`, and the mutable `containers`. One met again becomes a reference."""

    def __init__(self, is_leaf: Callable[[Any], bool], containers: list[Any] | None = None) -> None:
        self._is_leaf = is_leaf
        self.leaves: list[Any] = []
        self.containers = containers or []
        self._numbers = {id(each): number for number, each in enumerate(self.containers)}

    def flatten(self, value: Any) -> Structure:
        cls = type(value)
        name = _BUILTINS.get(cls)
        if name is None and self._is_leaf(value):
            self.leaves.append(value)
            return ("leaf",)
        if value is None or cls in (bool, int, float, str):
            return (cls.__name__, value)
        if cls is torch.SymInt:  # An open size, as a sliding cache counts its tokens.
            return ("int", value)
        if name is None and isinstance(value, tuple | list | dict):
            _require_only_items(value)
        if isinstance(value, tuple):
            return ("sequence", name or _name(cls), *map(self.flatten, value))
        if id(value) in self._numbers:
            return ("again", self._numbers[id(value)])
        if isinstance(value, list):
            structure = ("sequence", name or _name(cls), *map(self.flatten, value))
        elif (items := items_of(value)) is not None:
            pairs = [(_constant(key), self.flatten(item)) for key, item in items.items()]
            structure = ("mapping", name or _name(cls), *pairs)
        elif isinstance(value, _TORCH_CONSTANTS):
            return ("torch", str(value).removeprefix("torch."))
        elif cls is torch.device:
            return ("device", str(value))
        elif is_cache_class(value):
            return ("class", _name(value))
        else:
            raise UnsupportedError(
                f"it takes or returns a {cls.__qualname__}, which no graph can hold"
            )
        self._numbers[id(value)] = len(self.containers)
        self.containers.append(value)
        return structure


def _require_only_items(container: Any) -> None:
    """An attribute may only repeat an item, as those of a model's output do."""
    items = container if isinstance(container, dict) else {}
    for name, value in getattr(container, "__dict__", {}).items():
        if value is not items.get(name):
            kind = type(container).__qualname__
            raise UnsupportedError(f"it takes or returns a {kind} with the attribute {name}")


def require_remakable(value: Any, is_leaf: Callable[[Any], bool]) -> None:
    """A subclass's constructor may take other arguments, or change what it is given."""
    first, second = Flattener(is_leaf), Flattener(is_leaf)
    structure = first.flatten(value)
    with contextlib.suppress(Exception):
        is_alike = second.flatten(unflatten(structure, iter(first.leaves))) == structure
        if is_alike and all(map(operator.is_, first.leaves, second.leaves)):
            return
    raise UnsupportedError("it takes or returns a container that cannot be remade from its items")


def items_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    is_record = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return vars(value) if is_record or is_cache_class(type(value)) else None


def changeable(container: Any) -> Any:
    """The list or dict through which a call may change an argument, or None if it may not."""
    if is_cache_class(type(container)):
        return vars(container)
    return container if type(container) in (list, dict) else None


def unflatten(structure: Any, leaves: Iterator[Any], containers: list[Any] | None = None) -> Any:
    """`containers` starts as the flattener's did, and gains those that are made."""
    containers = [] if containers is None else containers
    match structure:
        case ("leaf",):
            return next(leaves)
        case ("again", number):
            return containers[number]
        case ("torch", name):
            return getattr(torch, name)
        case ("device", name):
            return torch.device(name)
        case ("class", name):
            return _class(name)
        case ("sequence", name, *items):
            cls, values = _class(name), [unflatten(item, leaves, containers) for item in items]
            made = cls(*values) if hasattr(cls, "_fields") else cls(values)
        case ("mapping", name, *pairs):
            fields = {unflatten(k, leaves): unflatten(v, leaves, containers) for k, v in pairs}
            made = _mapping(_class(name), fields)
        case _:
            return structure[1]
    if not isinstance(made, tuple):
        containers.append(made)
    return made


def class_names(structure: Any) -> Iterator[str]:
    """Each as "module:name"."""
    match structure:
        case ("sequence", name, *items):
            yield name
            for item in items:
                yield from class_names(item)
        case ("mapping", name, *pairs):
            yield name
            for _, item in pairs:
                yield from class_names(item)


def _constant(key: Any) -> Structure:
    return ("str", key) if type(key) is str else Flattener(lambda value: False).flatten(key)


def _mapping(cls: Any, items: dict[Any, Any]) -> Any:
    if not (dataclasses.is_dataclass(cls) or is_cache_class(cls)):
        return cls(items)
    if issubclass(cls, dict):  # type: ignore[arg-type]
        return cls(**items)  # type: ignore[operator]
    instance = object.__new__(cls)  # type: ignore[arg-type]
    vars(instance).update(items)  # Its `__post_init__` has run once already.
    return instance


def _name(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    if _class(name) is not cls or hasattr(cls, "default_factory"):
        raise UnsupportedError(f"it takes or returns a {cls.__qualname__}, which cannot be remade")
    return name


def _class(name: str) -> Any:
    """Nothing is imported, so a stored name cannot run code."""
    module, _, path = name.partition(":")
    return functools.reduce(
        lambda parent, part: getattr(parent, part, None), path.split("."), sys.modules.get(module)
    )
