"""Chooses between the plain and the paired int16 loop, and the paired loop's tile.

All give the same bits, so the choice is no part of a build's key, and any build serves any
processor with its instruction set.
"""

import contextlib
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accel.machine import source_digest, with_imports
from accel.protocol import Context

from ..runtime.memory import Memory
from ..tir.builder import loop
from . import loading
from .hardware import KEPT_SECONDS, Processor
from .isa import PAIRED_ROWS, InstructionSet
from .kernels.arithmetics import product_in
from .kernels.blocks import packed_sizes
from .kernels.launch import Launch
from .kernels.thread import Worker
from .runtime.table import Table

# `paired_rows` where nothing can be measured. Other processors then get the plain loop.
KNOWN = {"znver5-avx512-vnni": 4}
# The paired loop must make up for its slower packing. Of tiles that nearly tie, the first stays.
PAIRING_GAIN, TILE_GAIN = 1.1, 1.05
# A run takes about 0.1 ms, so most escape the system's other processes.
ROUNDS, ROWS, VALUES, REPEATS = 60, 60, 768, 8
# A machine is steady if its median time is within this of its best.
STEADY = 1.1
_FILE = "loop.json"

# The seconds that each run took, for each value of `paired_rows`.
Timings = Mapping[int, Sequence[float]]
# A process measures once. None stands for a machine that was busy.
_measured: dict[InstructionSet, int | None] = {}


class _BusyError(Exception):
    """Keeps the store from making an entry."""


def choose(processor: Processor, context: Context, code_key: object) -> InstructionSet:
    """The processor's instruction set, with its fastest loop."""
    isa, rows = processor.isa, KNOWN.get(processor.records_name, 0)

    def make(folder: Path) -> None:
        if isa not in _measured:
            _measured[isa] = _fastest(measure(isa))
        if _measured[isa] is None:
            raise _BusyError
        (folder / _FILE).write_text(json.dumps(_measured[isa]))

    if processor.is_here:
        source = source_digest(*with_imports(Path(__file__)))
        key = [code_key, source, processor.records_name, time.time() // KEPT_SECONDS]
        with contextlib.suppress(_BusyError):
            rows = json.loads((context.cached("loops", key, make) / _FILE).read_text())
    return replace(isa, paired_rows=rows)


def _fastest(timings: Timings) -> int | None:
    best = {rows: min(times) for rows, times in timings.items()}
    if any(statistics.median(timings[rows]) > STEADY * best[rows] for rows in best):
        return None
    chosen = 0
    for rows in PAIRED_ROWS:
        if best[rows] * (TILE_GAIN if chosen else PAIRING_GAIN) < best[chosen]:
            chosen = rows
    return chosen


@dataclass(frozen=True)
class Probe:
    """Multiplies a block of rows by a panel, again and again."""

    paired_rows: int

    def emit(self, worker: Worker) -> None:
        rows, panel = worker.scratch["rows"], worker.scratch["panel"]
        out, n = worker.tensors["out"], worker.sizes
        with loop(n.repeats):
            product = product_in(worker, "int16")
            product.block(rows, n.block, panel, panel, out.start, out.row_stride)


def _probe(isa: InstructionSet) -> Launch:
    sizes = packed_sizes(isa, "int16", VALUES) | dict(block=ROWS, repeats=REPEATS)
    scratch = dict(rows=ROWS * sizes["row_stride"], panel=sizes["panel_rows"] * isa.panel)
    return Launch(Probe(isa.paired_rows), (), (1, ROWS, isa.panel), sizes, scratch)


def measure(isa: InstructionSet) -> Timings:
    """The loops take turns, on this thread, so that a change of pace meets them all."""
    variants = [replace(isa, paired_rows=rows) for rows in (0, *PAIRED_ROWS)]
    launches = [_probe(variant) for variant in variants]
    kernels = loading.load(launches, variants)
    scratch = Memory(4 * max(launch.scratch_bounds[-1] for launch in launches)).bytes.zero_()
    out = Memory(4 * ROWS * isa.panel).bytes
    table = Table(kernels.entry, [(launch.attrs | {"parallel": False}, 1) for launch in launches])
    runs: dict[int, Callable[[], None]] = {}
    for row, variant in enumerate(variants):
        table.write(row, [(out.data_ptr(), (0, isa.panel))])
        runs[variant.paired_rows] = table.bind(range(row, row + 1), scratch.data_ptr(), 1)
    timings: dict[int, list[float]] = {rows: [] for rows in runs}
    for _ in range(ROUNDS):
        for rows, run in runs.items():
            start = time.perf_counter()
            run()
            timings[rows].append(time.perf_counter() - start)
    return timings
