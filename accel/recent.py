"""A bounded cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Recent(OrderedDict[Hashable, Value], Generic[Value]):
    """Keeps the `limit` most recently fetched values."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def fetch(self, key: Any, make: Callable[..., Value], *arguments: Any) -> Value:
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            pass
        value = self[key] = make(*arguments)
        if len(self) > self._limit:
            self.popitem(last=False)
        return value
