"""Values derived from weights: shared by a component's builds, and remade when a weight changes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from accel.protocol import Weight


class Derived:
    """One value, made from the weights with these names. A backend says how, in `_make`."""

    # A view of the user's tensor, which an equal one may replace, is taken anew on each call.
    is_alias = False
    generation = -1  # `DerivedValues.generation_of` the weights when it was last refreshed.
    _make: Callable[..., None]

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._versions: list[Hashable] | None = None

    def is_stale(self, weights: Mapping[str, Weight]) -> bool:
        return self._versions_in(weights) != self._versions or self.is_alias

    def refresh(self, weights: Mapping[str, Weight], *args: Any) -> None:
        if self.is_stale(weights):
            self._versions = None  # In case the work is interrupted.
            self._make(weights, *args)
            self._versions = self._versions_in(weights)

    def _versions_in(self, weights: Mapping[str, Weight]) -> list[Hashable]:
        return [weights[name].version for name in self._names]


Value = TypeVar("Value", bound=Derived)


class DerivedValues(Generic[Value]):
    """Holds a value for as long as a loaded build uses it. Take `lock` while using any."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._values: weakref.WeakValueDictionary[Hashable, Value] = weakref.WeakValueDictionary()
        self._weights: Mapping[str, Weight] | None = None
        self._generation = 0

    def generation_of(self, weights: Mapping[str, Weight]) -> int:
        """A number that changes whenever the weights may have."""
        if weights is not self._weights:
            self._generation += 1
            self._weights = weights
        return self._generation

    def refresh(self, values: Iterable[Value], weights: Mapping[str, Weight], *args: Any) -> None:
        """Remake those that are stale. `args` go to their `_make`."""
        generation = self.generation_of(weights)
        for value in values:
            if value.generation != generation or value.is_alias:
                value.refresh(weights, *args)
                value.generation = generation
