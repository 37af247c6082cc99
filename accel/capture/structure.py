"""Splits nested arguments or results into leaves and a structure that can be stored as JSON."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accel.errors import UnsupportedError

Structure = tuple[Any, ...]
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format)
_BUILTINS = {cls: f"builtins:{cls.__name__}" for cls in (tuple, list, dict)}


def flatten(value: Any, leaves: list[Any], is_leaf: Callable[[Any], bool]) -> Structure:
    """Append the leaves to `leaves`, and return the structure."""
    cls = type(value)
    name = _BUILTINS.get(cls)
    if name is None and is_leaf(value):
        leaves.append(value)
        return ("leaf",)
    if value is None or cls in (bool, int, float, str):
        return (cls.__name__, value)
    if isinstance(value, (list, tuple)):
        return ("sequence", name or _name(cls), *[flatten(item, leaves, is_leaf) for item in value])
    if isinstance(value, dict) or (dataclasses.is_dataclass(cls) and hasattr(value, "__dict__")):
        items = value if isinstance(value, dict) else vars(value)
        pairs = [(flatten(k, [], _never), flatten(v, leaves, is_leaf)) for k, v in items.items()]
        return ("mapping", name or _name(cls), *pairs)
    if isinstance(value, _TORCH_CONSTANTS):
        return ("torch", str(value).removeprefix("torch."))
    if cls is torch.device:
        return ("device", str(value))
    raise UnsupportedError(f"it takes or returns a {cls.__qualname__}, which no graph can hold")


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    match structure:
        case ("leaf",):
            return next(leaves)
        case ("torch", name):
            return getattr(torch, name)
        case ("device", name):
            return torch.device(name)
        case ("sequence", name, *items):
            cls, values = _class(name), [unflatten(item, leaves) for item in items]
            return cls(*values) if hasattr(cls, "_fields") else cls(values)
        case ("mapping", name, *pairs):
            return _mapping(
                _class(name), {unflatten(k, leaves): unflatten(v, leaves) for k, v in pairs}
            )
    return structure[1]


def _never(value: object) -> bool:
    return False


def _mapping(cls: Any, items: dict[Any, Any]) -> Any:
    if not dataclasses.is_dataclass(cls):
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
