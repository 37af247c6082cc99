"""Reads a prompt file: text with a prompt a line, or JSON Lines with settings for each row."""

from __future__ import annotations

import json
import re
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from accel.cli import values
from accel.cli.request import Request
from accel.errors import AccelError

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_EXAMPLE = '{"prompt": "a red fox", "seed": 1}'
_PARSERS: dict[str, Callable[[str], Any]] = {
    # A prompt of several lines may be code or a chat template, whose last characters matter.
    "prompt": lambda text: text if "\n" in text.strip() else text.strip(),
    "negative_prompt": str.strip,
    "size": values.size,
    "width": values.side,
    "height": values.side,
    "batch": values.positive_int,
    "frames": values.positive_int,
    "duration": values.positive_number,
    "steps": values.positive_int,
    "guidance": values.number,
    "beams": values.positive_int,
    "new_tokens": values.positive_int,
    "truncate": values.positive_int,
    "seed": values.seed,
}
_ALIASES = {
    "text": "prompt",
    "num_images_per_prompt": "batch",
    "num_inference_steps": "steps",
    "num_frames": "frames",
    "guidance_scale": "guidance",
    "num_beams": "beams",
    "max_new_tokens": "new_tokens",
}


def requests_from_flags(args: Namespace) -> list[Request]:
    defaults = Request.from_flags(args)
    return read_prompts(args.prompts, defaults) if args.prompts else [defaults]


def read_prompts(path: Path, defaults: Request) -> list[Request]:
    """Return a request for each row. What a row leaves out comes from `defaults`."""
    lines = {f"{path}, line {n}": line for n, line in enumerate(_lines(path), 1) if line}
    if not lines:
        raise AccelError(f"{path} holds no prompts. Write one on each line.")
    # A brace alone is not enough: some people write prompts such as "{red|blue} car".
    is_json = path.suffix.lower() in _JSON_SUFFIXES or re.match(
        r'{\s*"', next(iter(lines.values()))
    )
    if not is_json:
        return [replace(defaults, prompt=line, origin=origin) for origin, line in lines.items()]

    rows = {origin: _json_object(line, origin) for origin, line in lines.items()}
    requests = [replace(defaults, origin=at, **_settings(row, at)) for at, row in rows.items()]
    if unknown := {key for row in rows.values() for key in row} - {*_PARSERS, *_ALIASES}:
        print(
            f"accel: warning: {path}: ignoring {', '.join(sorted(unknown))}. "
            f"The known keys are {', '.join(_PARSERS)}.",
            file=sys.stderr,
        )
    return requests


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise AccelError(f"Cannot read {path}: {error.strerror}. Check --prompts.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise AccelError(
            f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8."
        ) from error
    return [line.strip() for line in text.split("\n")]


def _json_object(line: str, origin: str) -> dict[str, Any]:
    remedy = f"Write one object on each line, such as {_EXAMPLE}."
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"invalid JSON at column {error.colno} ({error.msg})"
        raise AccelError(f"{origin}: {cause}. {remedy}") from error
    except ValueError as error:
        raise AccelError(f"{origin}: a number has thousands of digits. Shorten it.") from error
    if not isinstance(row, dict):
        raise AccelError(f"{origin}: this is not a JSON object. {remedy}")
    return row


def _settings(row: dict[str, Any], origin: str) -> dict[str, Any]:
    settings = {}
    for key, value in row.items():
        name = _ALIASES.get(key, key)
        overridden = name != key and row.get(name) is not None
        if name in _PARSERS and value is not None and not overridden:
            try:
                settings[name] = _parse(name, value)
            except ArgumentTypeError as error:
                raise AccelError(f'{origin}: "{key}": {error}.') from error
    if "prompt" not in settings:
        raise AccelError(f'{origin}: there is no "prompt" or "text". Add one, as in {_EXAMPLE}.')
    if "size" in settings:
        settings["width"], settings["height"] = settings.pop("size")
    return settings


def _parse(name: str, value: object) -> Any:
    if isinstance(value, str):
        if re.search("[\\ud800-\\udfff]", value):  # What is left of an emoji that was cut in two.
            raise ArgumentTypeError("expected whole characters, not half of a \\u surrogate pair")
        return _PARSERS[name](value)
    if name.endswith("prompt"):
        raise ArgumentTypeError(f"expected a string, not {json.dumps(value)}")
    # pandas writes 20 as 20.0 in a column with gaps.
    return _PARSERS[name](json.dumps(value).removesuffix(".0"))
