"""The steps of a plan that are our own templates, as the rows of one table."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from accel import kv_cache

from ...runtime.plan import Plan, Step, View
from ..conventions import CACHE
from .places import Places
from .table import Operand, Table
from .tallies import Tallies

# Python answers Ctrl-C only between native calls, so each ends after about this much work.
FLOPS_PER_CALL = 2**35


class Templates:
    def __init__(self, plan: Plan, places: Places, tallies: Tallies, entry: int) -> None:
        self._steps, self._places, self._tallies = plan.steps, places, tallies
        self._buffers = plan.buffers
        numbers = [number for number, step in enumerate(plan.steps) if is_template(step)]
        self._rows = {number: row for row, number in enumerate(numbers)}
        self._cache_steps: dict[ContextVar[kv_cache.Pool], list[int]] = {}
        for number in (number for number in numbers if "cache" in plan.steps[number].attrs):
            source = kv_cache.encoded if "encoded" in plan.steps[number].attrs else kv_cache.current
            self._cache_steps.setdefault(source, []).append(number)
        self._pools: dict[object, Callable[[], kv_cache.Pool | None]] = {}  # The bound ones.
        # A per-call buffer's number, the table's cell for it, and an offset into it.
        self._patches: list[tuple[int, int, int]] = []
        self._weights: list[tuple[View, int]] = []  # Each with its cell.
        self._repacks: dict[int, Callable[[], None]] = {}
        self._fill_table(entry)

    def bind(self, steps: range, scratch: int, workers: int) -> Callable[[], None]:
        calls, start = [], steps.start
        for stop in (*filter(self._repacks.__contains__, steps), steps.stop):
            if start < stop:
                first = self._rows[start]
                calls.append(self._table.bind(range(first, first + stop - start), scratch, workers))
            calls += [self._repacks[stop]] if stop < steps.stop else []
            start = stop
        return calls[0] if len(calls) == 1 else functools.partial(_in_turn, calls)

    def bind_weights(self, buffers: Container[int]) -> None:
        """Point the kernels at these prepared values, which may have moved."""
        for view, cell in self._weights:
            if view.buffer in buffers:
                self._table.cells[cell] = self._places.address(view)

    def narrow(self, number: int, weights: Operand | None, sizes: Sequence[int] = ()) -> None:
        """Have a step read other weights, with other first sizes. None stands for its own."""
        operands, row = self._operands(number), self._rows[number]
        if weights:
            operands[len(self._tallies.operands(self._steps[number]))] = weights
        self._table.write(row, operands)
        for at, size in enumerate(sizes, self._table.cell(row, len(operands))):
            self._table.cells[at] = size

    def repack(self, number: int, address: int, pack: Callable[[], None]) -> None:
        """Have a step read its weights at `address`, where `pack` first puts them."""
        operand = len(self._tallies.operands(self._steps[number]))
        self._table.cells[self._table.cell(self._rows[number], operand)] = address
        self._repacks[number] = pack

    @contextmanager
    def first_half(self, number: int) -> Iterator[None]:
        """Within this, a halvable step does half of its batch."""
        step, row = self._steps[number], self._rows[number]
        tensors = len(self._tallies.operands(step)) + len(step.args) + 1
        numbers = step.attrs["numbers"]
        cells = {self._table.cell(row, tensors + at): numbers[at] for at in step.attrs["batched"]}
        try:
            for cell, whole in cells.items():
                self._table.cells[cell] = whole // 2
            yield
        finally:
            for cell, whole in cells.items():
                self._table.cells[cell] = whole

    def set_addresses(self) -> None:
        """Point the kernels at this call's tensors."""
        for source, numbers in self._cache_steps.items():
            pool, bound = source.get(), self._pools.pop(source, None)
            if not bound or bound() is not pool:
                for number in numbers:
                    self._table.write(self._rows[number], self._operands(number, pool))
            self._pools[source] = weakref.ref(pool)
        for number, cell, offset in self._patches:
            self._table.cells[cell] = self._places.per_call[number].data_ptr() + offset

    def _fill_table(self, entry: int) -> None:
        steps = self._steps
        firsts = {
            n: len(CACHE if "cache" in steps[n].attrs else self._tallies.operands(steps[n]))
            for n in self._rows
        }
        calls = [(steps[n].attrs, firsts[n] + len(steps[n].args) + 1) for n in self._rows]
        self._table = Table(entry, calls)
        for number, row in self._rows.items():
            if "cache" not in steps[number].attrs:
                self._table.write(row, self._operands(number))
            for at, view in enumerate((*steps[number].args, steps[number].out), firsts[number]):
                if self._places.is_per_call(view):
                    self._patches.append((view.buffer, self._table.cell(row, at), 4 * view.offset))
                elif self._buffers[view.buffer].recipe:
                    self._weights.append((view, self._table.cell(row, at)))

    def _operands(self, number: int, pool: kv_cache.Pool | None = None) -> list[Operand]:
        step = self._steps[number]
        operands = self._tallies.operands(step)
        if pool:
            tensors = *pool.layer(*step.attrs["cache"]), pool.mask[None], pool.tokens[None]
            operands = [(tensor.data_ptr(), tensor.stride()[:2]) for tensor in tensors]
        views = (*step.args, step.out)
        return operands + [(self._places.address(view), view.steps[:2]) for view in views]


def _in_turn(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()


def is_template(step: Step) -> bool:
    return step.op == "kernel" and not step.attrs.get("generated")


def runs(plan: Plan) -> Iterator[range]:
    """The steps in order, with templates together if they follow each other in one stage."""
    start = flops = 0
    for stop, step in enumerate(plan.steps, 1):
        flops += step.attrs.get("flops", 0)
        pair = plan.steps[stop - 1 : stop + 1]
        joins = len(pair) == 2 and all(is_template(x) and "halvable" not in x.attrs for x in pair)
        if not joins or plan.stage_of[stop - 1] != plan.stage_of[stop] or flops > FLOPS_PER_CALL:
            yield range(start, stop)
            start, flops = stop, 0
