"""A bounded cache."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
MOST_ENTRIES = 1024


class LruCache(OrderedDict[Hashable, Value], Generic[Value]):
    """Keeps the `limit` most recently used values.

    A program that goes round more keys than that would miss every time. So each dropped key that
    is asked for again raises the limit by one.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit
        self._dropped: deque[int] = deque(maxlen=MOST_ENTRIES)  # Hashes, which keep nothing alive.

    def recall(self, key: Any) -> Value | None:
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            return None

    def keep(self, key: Any, value: Value) -> Value:
        if key not in self and hash(key) in self._dropped:
            self._dropped.remove(hash(key))
            self._limit = min(self._limit + 1, MOST_ENTRIES)
        self[key] = value
        if len(self) > self._limit:
            self._dropped.append(hash(self.popitem(last=False)[0]))
        return value

    def fetch(self, key: Any, make: Callable[..., Value], *arguments: Any) -> Value:
        found = self.recall(key)
        return self.keep(key, make(*arguments)) if found is None else found
