"""The fields of a benchmark's results, which are also the JSON that users keep.

A field may be added if it has a default. Any other change needs a new `VERSION`, and
`Benchmark.load` must still read the old ones. docs/benchmark.md explains each field.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from accel.support.timing import Times

FORMAT, VERSION = "accel-benchmark", 1
Status = Literal["ok", "fell back", "failed", "out of memory", "skipped"]


@dataclass(frozen=True)
class Part:
    """A component of a pipeline, or a phase of a language model's call."""

    calls: int
    time: Times  # Of one call.
    speedup: float | None = None
    backend: str | None = None
    check_error: float | None = None
    eager_calls: int = 0


@dataclass(frozen=True)
class Row:
    """One contender on one case."""

    case: str
    contender: str
    status: Status
    note: str | None = None
    time: Times | None = None
    speedup: float | None = None
    build_seconds: float | None = None
    warmup_seconds: float | None = None
    peak_bytes: int | None = None
    relative_error: float | None = None
    psnr: float | None = None
    token_agreement: float | None = None
    builds: int = 0
    cache_hits: int = 0
    compiled_calls: int = 0
    eager_calls: int = 0
    parts: dict[str, Part] = field(default_factory=dict)
    startup_peak_bytes: int | None = None


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int
    device: str
    gpu: str | None
    system: str


@dataclass(frozen=True)
class Method:
    repeats: int
    warmup: int
    flush_cache: bool
    seed: int


@dataclass(frozen=True)
class Results:
    created: str
    model: str
    machine: Machine
    versions: dict[str, str]
    method: Method
    cases: dict[str, dict[str, Any]]
    contenders: dict[str, dict[str, Any]]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
