"""A job's time limit, and where its time went."""

import contextlib
import math
import time
from collections.abc import Iterator


class Clock:
    def __init__(self, limit: float | None) -> None:
        self._start = time.monotonic()
        self.deadline = math.inf if limit is None else self._start + limit
        self.phases: dict[str, float] = {}

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self.deadline

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.phases[name] = self.phases.get(name, 0.0) + time.monotonic() - start
