"""A kernel, one call of it, and the TensorIR function that carries its arguments."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

from tvm.script.ir_builder import tirx as ir

from ...runtime.layout import round_up
from ...tir.builder import Tensor, index
from ...tir.launch import BaseLaunch
from ...tir.native import Library
from ..isa import InstructionSet
from .claims import COUNTERS
from .thread import CACHE_LINE_WORDS, Pointer, Worker, let

# A kernel that enforces the error bound takes this tensor first. The runtime passes it.
TALLY = "tally"
_DTYPES = {TALLY: "float64", "numbers": "int64"}
_ANY_LENGTH = index(2**48)
_SCHEDULE = (
    "arithmetic",
    "scheme",
    "block",
    "strip",
    "slice",
    "key_block",
    "query_block",
    "paired_rows",
)


class Kernel(Protocol):
    """A frozen dataclass whose fields are all that the machine code depends on."""

    def emit(self, worker: Worker) -> None: ...


@dataclass(frozen=True)
class Launch(BaseLaunch):
    """One call of a kernel. `inputs` names its tensors in order; the result is called "out"."""

    kernel: Kernel
    inputs: tuple[str, ...]
    shape: tuple[int, int, int]
    sizes: dict[str, int]
    scratch: dict[str, int] = field(default_factory=dict)
    flops: int = 0
    # Halving these sizes gives the first half of the batch.
    batched: tuple[str, ...] = ()
    # It reads each value of these tensors just before it writes the result for that place.
    overwritable: tuple[str, ...] = ()
    # Whether its threads share out their tasks by `claims`.
    claims: bool = False

    @property
    def attrs(self) -> dict[str, Any]:
        chosen = vars(self.kernel) | self.sizes
        tensors = [name for name in self.inputs if name != TALLY]
        return super().attrs | {
            "batched": [list(self.sizes).index(name) for name in self.batched],
            "overwritable": [tensors.index(name) for name in self.overwritable],
            "scratch": self.scratch_bounds[-1],
            "arithmetic": chosen.get("arithmetic", "fp32"),
            "schedule": ", ".join(f"{name} {chosen[name]}" for name in _SCHEDULE if name in chosen),
        }

    @property
    def scratch_bounds(self) -> list[int]:
        """Where each of a worker's scratch areas starts, and where the last one ends."""
        bounds = [0]
        for words in self.scratch.values():
            bounds.append(bounds[-1] + round_up(words, CACHE_LINE_WORDS))
        return bounds

    @property
    def numbers(self) -> list[int]:
        return [*self.sizes.values(), *self.scratch_bounds, *[0] * (COUNTERS * self.claims)]

    @property
    def pointers(self) -> dict[str, str]:
        """The dtype of each array that the kernel takes."""
        names = *self.inputs, "out", "scratch", "numbers"
        return {name: _DTYPES.get(name, "float32") for name in names}

    def emit(self, library: Library, isa: InstructionSet) -> None:
        """Write `symbol(*inputs, out, scratch, numbers, worker, workers)`, one thread's share."""
        parameters = {name: f"{dtype}*" for name, dtype in self.pointers.items()}
        parameters |= {"worker": "int64", "workers": "int64"}
        with library.function(self.symbol, parameters) as (*pointers, worker, workers):
            starts = {
                name: Pointer(
                    ir.decl_buffer((_ANY_LENGTH,), dtype, data=at, align=4), index(0), isa.lanes
                )
                for (name, dtype), at in zip(self.pointers.items(), pointers, strict=True)
            }
            scratch, numbers = starts.pop("scratch"), starts.pop("numbers").buffer
            count, end = len(self.sizes) + len(self.scratch_bounds), len(self.numbers)
            values = (let(numbers[i]) for i in (*range(count), *range(end, end + 2 * len(starts))))
            counters = Pointer(numbers, index(count), isa.lanes) if self.claims else None
            sizes = SimpleNamespace(**{name: next(values) for name in self.sizes})
            offsets = {name: next(values) for name in self.scratch}
            scratch += worker * next(values)
            areas = {name: (scratch + offset).fixed() for name, offset in offsets.items()}
            tensors = {
                name: Tensor(start, next(values), next(values)) for name, start in starts.items()
            }
            self.kernel.emit(Worker(isa, tensors, sizes, areas, worker, workers, counters))
