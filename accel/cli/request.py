"""One call of a model, in the command line's words."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from accel.errors import AccelError, is_out_of_memory, summarise


@dataclass(frozen=True)
class Request:
    """None leaves a setting to the model."""

    prompt: str | None = None
    negative_prompt: str | None = None
    width: int | None = None
    height: int | None = None
    batch: int | None = None
    frames: int | None = None
    duration: float | None = None
    steps: int | None = None
    guidance: float | None = None
    beams: int | None = None
    new_tokens: int | None = None
    truncate: int | None = None
    chat: bool | None = None
    image: str | None = None
    mask: str | None = None
    strength: float | None = None
    seed: int | None = None
    origin: str = field(default="the command line", compare=False)

    @classmethod
    def from_flags(cls, args: Namespace) -> Request:
        given = cls(**{f.name: getattr(args, f.name) for f in fields(cls) if f.name in args})
        return replace(given, width=args.size[0], height=args.size[1]) if args.size else given

    def settings(self) -> dict[str, Any]:
        """What was given for the model's call."""
        names = (f.name for f in fields(self) if f.name not in ("seed", "origin"))
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Say where a call came from if it fails. Models reject one with any type of error."""
        try:
            yield
        except AccelError as error:
            raise AccelError(f"{self.origin}: {error}") from error
        except Exception as error:
            cause = (
                "out of memory. Use a smaller size or batch."
                if is_out_of_memory(error)
                else f"the model refused the call ({summarise(error)}). Change the settings, or "
                "leave them to the model."
            )
            raise AccelError(f"{self.origin}: {cause}") from error
