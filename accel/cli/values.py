"""Parsers for the values that flags and prompt files share."""

from __future__ import annotations

import json
import math
import re
from argparse import ArgumentTypeError

_BYTES_PER_UNIT = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or float(text) == 0:
        raise ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    if float(text) >= 2**63:  # `int` refuses thousands of digits.
        raise ArgumentTypeError(f"expected a number below 2**63, not {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 100 or int(text) >= 2**64:
        raise ArgumentTypeError(f"expected a whole number from 0 to 2**64 - 1, not {text!r}")
    return int(text)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ArgumentTypeError(f"expected a number such as 7.5, not {text!r}")
    return value


def positive_number(text: str) -> float:
    if number(text) <= 0:
        raise ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def side(text: str) -> int:
    pixels = positive_int(text)
    if pixels % 8:
        raise ArgumentTypeError(
            f"expected a multiple of 8, such as {-(-pixels // 8) * 8}, not {text}"
        )
    return pixels


def size(text: str) -> tuple[int, int]:
    width, cross, height = text.lower().partition("x")
    if not cross:
        raise ArgumentTypeError(f"expected WIDTHxHEIGHT, such as 512x768, not {text!r}")
    return side(width), side(height)


def option(text: str) -> tuple[str, object]:
    """Parse KEY=VALUE. The value is JSON if it can be, such as 4 or true, and else a string."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.lower())
    if not match or float(match[1]) >= 2**63:
        raise ArgumentTypeError(f"expected a size such as 500M or 2G, not {text!r}")
    return int(float(match[1]) * _BYTES_PER_UNIT[match[2] or ""])
