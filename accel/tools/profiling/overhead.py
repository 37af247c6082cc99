"""What the profiler spends on each event, so that it is not counted as the model's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

from accel.protocol import KernelNote
from accel.support.timing import timed
from accel.tools.profiling.marks import Marks
from accel.tools.profiling.recording import record
from accel.tools.profiling.spans import Kind, Span, tree

_CPU = torch.device("cpu")
_CALLS, _ROUNDS = 100, 3
# An event costs more in a model than in a loop, since operators evict the profiler from the caches.
_MOST_SLOWDOWN = 4
_TYPICAL = KernelNote(
    "Gemm_0123456789ab", "1536x576, 1x1x576", 10**6, 0, "int16", "gemm, int16, block 96", "a." * 16
)


def event_seconds(root: Span, added: float) -> dict[Kind, float]:
    """Share the seconds that profiling `added` to a call among its events.

    What they cannot account for is the machine's noise, and stays in the rows.
    """
    costs = _costs_in_a_loop()
    least = sum(costs[span.kind] for span in root.walk())
    slowdown = min(max(added, 0) / least, _MOST_SLOWDOWN) if least else 0
    return {kind: seconds * slowdown for kind, seconds in costs.items()}


def _costs_in_a_loop() -> dict[Kind, float]:
    """Measured on calls that do next to nothing, with the profiler and without."""
    module, mark = nn.Identity(), _TYPICAL.mark()
    x, weight = torch.ones(1, 1, 2, device=_CPU), torch.ones(2, 2, device=_CPU)
    marks = Marks(module, {})

    def kernel() -> None:
        if torch.autograd._profiler_enabled():
            with mark:
                pass

    operator = _cost("operator", lambda: nn.functional.linear(x, weight) * x, marks)
    return {
        "operator": operator,
        "scope": operator,
        "module": _cost("module", lambda: module(x), marks),
        "kernel": _cost("kernel", kernel, marks),
    }


def _cost(kind: Kind, call: Callable[[], object], marks: Marks) -> float:
    def repeat() -> None:
        for _ in range(_CALLS):
            call()

    plain = min(timed(repeat)[1] for _ in range(_ROUNDS))
    best = min((record(repeat, marks, _CPU) for _ in range(_ROUNDS)), key=lambda r: r.seconds)
    root = tree(best.results.events(), marks.places, marks.whole)
    return max(best.seconds - plain, 0) / Counter(span.kind for span in root.walk())[kind]
