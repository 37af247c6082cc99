"""The tallies of a plan's watched steps, and what they ask for after a call. See `bound`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np
import torch

from accel.protocol import InexactError, LossyLayer, Noise

from ...runtime.layout import round_up
from ...runtime.memory import Memory
from ...runtime.plan import Plan, Step
from ...runtime.weights import Prepared
from ..bound import FORMS, NOISE, SIZE, TALLY_SIZE
from .table import Operand

# Each thread has a row of tallies, which takes memory only once it is used.
MOST_THREADS = 4096
_CACHE_LINE_VALUES = 8


class Tallies:
    def __init__(self, plan: Plan, prepared: Mapping[int, Prepared]) -> None:
        steps = [step for step in plan.steps if "moves" in step.attrs]
        last = {number: plan.buffers[number].recipe[-1].attrs for number in prepared}
        fixed = [number for number, attrs in last.items() if "moves" in attrs]
        self._fixed = [prepared[number] for number in fixed]
        self._moves = [last[n]["moves"] for n in fixed] + [step.attrs["moves"] for step in steps]
        self._columns = {id(step): n * TALLY_SIZE for n, step in enumerate(steps, len(fixed))}
        self._stride = round_up(len(self._moves) * TALLY_SIZE + 1, _CACHE_LINE_VALUES)
        self._memory = Memory(8 * self._stride * MOST_THREADS, huge_pages=False)
        self._rows = self._memory.bytes.numpy().view(np.float64).reshape(MOST_THREADS, -1)
        self._in_use, self._start = self._rows[:1], np.zeros((1, self._stride))
        self._lossy = [step for step in steps if step.attrs.get("saving")]
        self._lossy_columns = np.array([self._columns[id(step)] for step in self._lossy], int)
        self._lossy_results = np.array([max(math.prod(x.out.shape), 1) for x in self._lossy])
        self._totals = self._start[0]
        # Rows of a lossy layer's number, and the column of a norm or difference that watches it.
        numbers = {name: n for n, step in enumerate(self._lossy) for name in step.attrs["moves"]}
        others = [step for step in steps if not step.attrs.get("saving")]
        pairs = [
            (numbers[name], self._columns[id(step)])
            for step in others
            for name in step.attrs["moves"]
            if name in numbers
        ]
        self._watched = np.array(pairs, int).reshape(-1, 2)

    @functools.cached_property
    def lossy(self) -> list[LossyLayer]:
        return [LossyLayer(step.attrs["moves"], step.attrs["saving"]) for step in self._lossy]

    @property
    def noises(self) -> list[Noise]:
        """Those of `lossy` in the last call. A step that did not run has zeros."""
        (layers, watchers), magnified = self._watched.T, np.ones(len(self._lossy))
        noise, size = (-self._totals[self._lossy_columns + at] for at in (NOISE, SIZE))
        with np.errstate(all="ignore"):
            np.fmax.at(
                magnified, layers, self._totals[watchers + NOISE] / self._totals[watchers + SIZE]
            )
            relative = np.where(noise == 0, 0.0, np.fmin(np.sqrt(magnified * noise / size), 1.0))
            absolute = np.nan_to_num(np.sqrt(noise / self._lossy_results))
        return list(zip(relative.tolist(), absolute.tolist(), strict=True))

    def operands(self, step: Step) -> list[Operand]:
        """What a kernel takes before its other tensors."""
        if (column := self._columns.get(id(step))) is None:
            return []
        return [(self._rows[0, column:].ctypes.data, (0, self._stride))]

    def prepare(self, threads: int) -> None:
        """For the calls until the weights or the count of threads change."""
        self._in_use, self._start = self._rows[:threads], np.zeros((threads, self._stride))
        for number, value in enumerate(self._fixed):
            self._start[0, number * TALLY_SIZE] = float(value.tensor[0])

    def clear(self) -> None:
        self._in_use[:] = self._start

    def note(self, step: Step, result: torch.Tensor) -> None:
        """Store the result of a `watch_*` step, which is its tally. Ignore any other step."""
        if step.op.startswith("watch_"):
            self._in_use[0, self._columns[id(step)] :][:TALLY_SIZE] = result.numpy()

    def enforce(self, outputs: list[torch.Tensor]) -> None:
        totals = self._totals = np.add.reduce(self._in_use)
        # This is quicker than `max`, and finds a NaN first too.
        if (worst := totals.item(totals.argmax())) <= 0:
            return
        if math.isnan(worst):  # A value was not finite, so the later tallies mean nothing.
            raise InexactError(outputs, {})
        asked = (self._moves[column // TALLY_SIZE] for column in np.flatnonzero(totals > 0))
        pairs = [pair for moves in asked for pair in moves.items()]
        if pairs:
            raise InexactError(outputs, dict(sorted(pairs, key=lambda pair: FORMS.index(pair[1]))))
