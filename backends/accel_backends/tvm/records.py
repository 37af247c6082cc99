"""The files that tuning leaves: `<tuning folder>/tvm/<target>/<run>/{trials,verdicts}.jsonl`.

A run appends only to its own folder, so jobs merge by copying. These files are the user's data:
every later release must read format 1, so a field may be added but never changed.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

FORMAT = 1
# Builds read only the verdicts, which are few.
TRIALS, VERDICTS = "trials.jsonl", "verdicts.jsonl"

# A template's name and parameters, as in {"kernel": "gemm", "block": 96, "strip": 128}, or a
# schedule from TVM's generated space: {"kernel": "generated", "tvm": version, "trace": [...]}.
Choice = Mapping[str, Any]
GENERATED = "generated"


def canonical(value: object) -> str:
    """Equal for equal JSON values."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Task:
    """What is tuned: the product in a fused operator, without the pointwise work around it.

    Records are filed under this, so the names in `shape` must keep their meaning for good.
    """

    operator: str
    shape: str  # a JSON object

    @classmethod
    def of(cls, operator: str, shape: Mapping[str, Any]) -> Task:
        return cls(operator, canonical(shape))


@dataclass(frozen=True)
class Record:
    """A candidate, timed alternately with the default kernel. With an `error` it has no times."""

    task: Task
    choice: Choice
    seconds: float | None = None
    default_seconds: float | None = None
    error: str | None = None
    use: bool = False  # a verdict's outcome
    machine: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return canonical(self.choice)

    @property
    def ratio(self) -> float:
        """Unlike the times, this compares across machines and across changes of load."""
        if self.error is not None or not self.seconds or not self.default_seconds:
            return math.inf
        return self.seconds / self.default_seconds


def winners(verdicts: Iterable[Record]) -> list[Record]:
    """The verdicts in favour, fastest first. Where merged jobs disagree, one against is enough."""
    ranked = sorted(verdicts, key=lambda record: (record.ratio, record.name))
    vetoed = {(record.task, record.name) for record in ranked if not record.use}
    return [r for r in ranked if r.ratio < 1 and (r.task, r.name) not in vetoed]


def folder_of(tuning_dir: Path, target: str) -> Path:
    return tuning_dir / "tvm" / target


def read(tuning_dir: Path, target: str, file_name: str) -> tuple[list[Record], int]:
    """Return every run's records, and how many lines are torn, damaged or of a later format."""
    records, skipped = [], 0
    for path in sorted(folder_of(tuning_dir, target).rglob(file_name)):
        try:
            lines = path.read_bytes().splitlines()
        except OSError:
            skipped += 1
            continue
        for line in filter(bytes.strip, lines):
            try:
                fields = json.loads(line)
                if fields["target"] == target:
                    records.append(_parse(fields))
            except (ValueError, KeyError, TypeError):
                skipped += 1
    return records, skipped


def _parse(fields: dict[str, Any]) -> Record:
    operator, choice, error = fields["operator"], fields["choice"], fields.get("error")
    times = [] if error is not None else [fields["seconds"], fields["default_seconds"]]
    if (
        fields["format"] != FORMAT
        or not all(isinstance(name, str) for name in (operator, choice["kernel"]))
        or not all(0 < seconds < math.inf for seconds in times)
    ):
        raise ValueError("not a record")
    seconds, default_seconds = times or (None, None)
    use = fields.get("use") is True and error is None
    task = Task.of(operator, fields["shape"])
    return Record(task, choice, seconds, default_seconds, error, use, fields.get("machine", {}))


class Log:
    """One run's files, which appear with its first record."""

    def __init__(self, tuning_dir: Path, target: str) -> None:
        run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        self._folder, self._target = folder_of(tuning_dir, target) / run, target

    def append(self, file_name: str, record: Record) -> None:
        fields = {
            "format": FORMAT,
            "target": self._target,
            "operator": record.task.operator,
            "shape": json.loads(record.task.shape),
            "seconds": record.seconds,
            "default_seconds": record.default_seconds,
            "error": record.error,
            **({"use": record.use} if file_name == VERDICTS else {}),
            "machine": record.machine,
            "choice": record.choice,
        }
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / file_name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")
            file.flush()
            os.fsync(file.fileno())
