"""A fused module with formulas for its sizes, stored with what its trace has assumed of them."""

import hashlib
import json
from pathlib import Path

from accel.sizes import Sizes, evaluate

from .ir import Module

_FILE = "open.json"


def save(folder: Path, fused: Module, conditions: str) -> None:
    (folder / _FILE).write_text(json.dumps([conditions, fused.to_json()]), encoding="utf-8")


class OpenModule:
    def __init__(self, folder: Path) -> None:
        self._conditions, self._fused = json.loads((folder / _FILE).read_bytes())
        # It counts as one of a program's kernels, so the symbolic trace gets a check of its own.
        self.name = f"open:{hashlib.sha256(self._fused.encode()).hexdigest()[:16]}"

    def takes(self, sizes: Sizes) -> bool:
        return bool(evaluate(self._conditions, sizes))

    def at(self, sizes: Sizes) -> Module:
        return Module.from_json(self._fused, sizes)
