"""Limits on the time that goes into tracing, building and packing regions, as against running."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

from accel.support.lru import LruCache

# Sizes may depend on values, as the tokens of an expert do. So after this many shapes, layers of
# one kind get a build for another only once eager has spent about as long on it as a build takes.
FREE_SHAPES, BUILD_SECONDS = 8, 0.5
# After this many changes to a region, each second spent on another must be matched by several of
# running.
FREE_CHANGES, _RUNNING_PER_CHANGE = 8, 4
_PATIENCE_GROWTH = 8


class Shapes:
    """Which shapes of input are worth a build, for each kind of layer."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._seconds_left: LruCache[float] = LruCache(4096)

    def seconds_left(self, kind: Hashable, shapes: Hashable) -> float:
        """How much longer these run eagerly before they get a build."""
        return self._seconds_left.fetch((kind, shapes), self._price, kind)

    def spend(self, kind: Hashable, shapes: Hashable, seconds: float) -> None:
        self._seconds_left.keep((kind, shapes), self.seconds_left(kind, shapes) - seconds)

    def never_build(self, kind: Hashable, shapes: Hashable) -> None:
        self._seconds_left.keep((kind, shapes), math.inf)

    def _price(self, kind: Hashable) -> float:
        self._counts[kind] += 1
        return 0.0 if self._counts[kind] <= FREE_SHAPES else BUILD_SECONDS


class Changes:
    """The Python around a region may give it other attributes or weights for each call.

    Each change needs a trace, a check or packing. The region runs in Python while it is in debt.
    """

    def __init__(self) -> None:
        self._count, self._debt = 0, 0.0
        self._shortest: float | None = None  # Of the calls that met no change.
        self._has_run_in_python = False

    @property
    def is_in_debt(self) -> bool:
        return self._debt > 0

    def note_attempt(self, has_changed: bool, seconds: float) -> None:
        self._count += has_changed
        if not has_changed:
            self._pay(seconds)
        elif self._count > FREE_CHANGES:
            self._debt += _RUNNING_PER_CHANGE * max(seconds - (self._shortest or 0.0), 0.0)

    def note_python(self, seconds: float) -> None:
        if self._has_run_in_python:  # The first such call builds the layers within.
            self._pay(seconds)
        self._has_run_in_python = True

    def _pay(self, seconds: float) -> None:
        self._debt -= seconds
        self._shortest = min(self._shortest or seconds, seconds)


class Idleness:
    """When to free builds that calls have stopped using.

    At once the first time, and later each time after that, since a hook may come and go with
    every step.
    """

    def __init__(self) -> None:
        self._patience = 1
        self._idle_calls: int | None = None  # None while nothing is loaded.

    def note_use(self) -> None:
        self._idle_calls = 0

    def frees_now(self) -> bool:
        """Note a call that had no use for the builds."""
        if self._idle_calls is None:
            return False
        self._idle_calls += 1
        if self._idle_calls < self._patience:
            return False
        self._idle_calls, self._patience = None, self._patience * _PATIENCE_GROWTH
        return True
