"""The kinds of reason for which a module's own Python must make a call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from accel.errors import UnsupportedError


class GraphRefusedError(UnsupportedError):
    """The backend cannot take something in the graph. It may take the submodules that lack that."""


class BuildRejectedError(UnsupportedError):
    """The call was captured, but no build may answer it. Smaller builds would do no better."""


class TooSmallError(BuildRejectedError):
    """A compiled call would cost as much as it gains."""


class SlowerError(BuildRejectedError):
    """The build has lost its race against eager."""


@dataclass(frozen=True)
class Refused:
    """The module's own Python must make this call, and `after` must be called when it has."""

    reason: str
    after: Callable[[], None]
    kind: type[UnsupportedError] = UnsupportedError
    is_lasting: bool = False  # Whether the cause is in the module, and so holds for any arguments.
    error: UnsupportedError | None = None  # Only with `strict`, since it keeps tensors alive.

    @property
    def is_divisible(self) -> bool:
        """Whether its submodules might be compiled."""
        return not issubclass(self.kind, BuildRejectedError)
