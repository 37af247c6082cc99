"""Tells the code of transformers and PEFT from anyone else's, wherever they are installed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_LIBRARIES = ("transformers.", "peft.")
_MACHINERY = ("torch", "accel")
_MASKS, _EXPERTS = "transformers.masking_utils", "transformers.integrations.moe"


@functools.cache
def is_stock(function: Any) -> bool:
    """`functools.wraps` gives a patch the name of what it wraps, so this looks at each wrapper."""
    code = getattr(function, "__code__", None)
    if code is None or not _home(function.__globals__, code).startswith((*_LIBRARIES, "torch.")):
        return False
    return not hasattr(function, "__wrapped__") or is_stock(function.__wrapped__)


def is_running() -> bool:
    """Whether a library's `forward` or mask has come here through no other code."""
    for code, home in _frames():
        if not home.startswith(_LIBRARIES):
            break
        if code.co_name == "forward" or home == _MASKS:
            return True
    return False


def is_routing() -> bool:
    """Whether transformers is sorting tokens by expert, which it undoes afterwards."""
    return next((home == _EXPERTS for _, home in _frames()), False)


def place() -> str:
    """The function of the model that is running."""
    return next((f"`{code.co_qualname}`" for code, _ in _frames()), "a layer")


def _frames() -> Iterator[tuple[CodeType, str]]:
    """The model's own, from the innermost outwards."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _MACHINERY or frame.f_code.co_name == "forward":
            yield frame.f_code, _home(frame.f_globals, frame.f_code)
        frame = frame.f_back


def _home(namespace: dict[str, Any], code: CodeType) -> str:
    """The module's name, or nothing for code that was put into it from elsewhere, as by `exec`."""
    return namespace.get("__name__", "") if namespace.get("__file__") == code.co_filename else ""
