"""The layers that tuning has chosen for `precision="mixed"`: one file for each checkpoint.

These are the user's data, like any tuning record, and are never pruned.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

FORMAT = 1


def path_of(tuning_dir: Path, backend: str, checkpoint: str) -> Path:
    return tuning_dir / "layers" / f"{backend}-{checkpoint}.json"


def read(path: Path) -> dict[str, str]:
    """The form of each layer that must not be lossy. A missing or damaged file has none."""
    try:
        record = json.loads(path.read_bytes())
        moves = dict(record["moves"]) if record["format"] == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return {name: form for name, form in moves.items() if isinstance(form, str)}


def write(path: Path, component: str, moves: Mapping[str, str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_suffix(f".{os.getpid()}.partial")
    record = {"format": FORMAT, "component": component, "moves": moves}
    staged.write_text(json.dumps(record, indent=1), encoding="utf-8")
    staged.replace(path)
