"""The names that a call looked up while it was traced. They are stored with its capture."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Reads:
    functions: set[tuple[str, str]] = field(default_factory=set)  # Those that ran, by `name_of`.
    globals: set[tuple[str, str]] = field(default_factory=set)  # The module, and the variable.
    attributes: set[str] = field(default_factory=set)  # Of any class, module or function.
    imports: set[str] = field(default_factory=set)
    environment: set[str] = field(default_factory=set)
    loggers: set[str] = field(default_factory=set)  # Those that were asked for their level.

    def add(self, other: Reads) -> Reads:
        """Return those of `other` that are new."""
        new = Reads(*(getattr(other, kind) - known for kind, known in vars(self).items()))
        for kind, known in vars(self).items():
            known |= getattr(new, kind)
        return new

    def as_json(self) -> dict[str, list[Any]]:
        def listed(name: Any) -> Any:
            return list(name) if isinstance(name, tuple) else name

        return {kind: list(map(listed, sorted(names))) for kind, names in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, list[Any]]) -> Reads:
        def hashable(name: Any) -> Any:
            return tuple(name) if isinstance(name, list) else name

        return cls(**{kind: set(map(hashable, names)) for kind, names in stored.items()})


# In place of a name that the code computes, as in `getattr(settings, name)` or `globals()[name]`.
ANY = "*"
