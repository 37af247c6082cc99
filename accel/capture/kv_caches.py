"""transformers' default KV caches, which a graph may make, or take empty and fill."""

from __future__ import annotations

from collections.abc import Iterable

from accel.errors import UnsupportedError

_HOME = "transformers.cache_utils"
_NAMES = frozenset(
    {"DynamicCache", "EncoderDecoderCache", "DynamicLayer", "DynamicSlidingWindowLayer"}
)


def is_cache_class(cls: object) -> bool:
    """Whether it is of a cache or of a cache's layer, whose attributes are all of its state."""
    return isinstance(cls, type) and cls.__name__ in _NAMES and cls.__module__ == _HOME


def require_empty(arguments: Iterable[object]) -> None:
    """One that holds tokens has another size in each call of a text."""
    for each in arguments:
        if is_cache_class(type(each)) and vars(each).get("is_initialized"):
            raise UnsupportedError("it is given a cache that holds earlier tokens")


def require_none(arguments: Iterable[object]) -> None:
    """A build for a block's first call alone would not pay."""
    if any(is_cache_class(type(each)) for each in arguments):
        raise UnsupportedError("it is given a cache")
