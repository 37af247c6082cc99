"""A list in the store that only grows, and that several processes may add to."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from accel.store import Store

_KIND = "checks"


class Journal:
    """Each item is a store entry of its own, keyed by the journal's key and its position."""

    def __init__(self, store: Store, key: object) -> None:
        self._store, self._key = store, key
        self._stored = 0
        self.entries: list[Any] = []
        self.catch_up()

    def catch_up(self) -> None:
        """Read what other processes have added."""
        while (entry := self._store.recall(_KIND, [self._key, self._stored])) is not None:
            self._take(entry)

    def append(self, entry: object, description: str) -> None:
        entry = json.loads(json.dumps(entry))
        with contextlib.suppress(OSError):  # Then the next process finds it out again.
            while True:
                key = [self._key, self._stored]
                self._take(self._store.remember(_KIND, key, lambda: entry, description))
                if self.entries[-1] == entry:
                    return
        self.entries.append(entry)

    def _take(self, entry: object) -> None:
        self.entries.append(entry)
        self._stored += 1
