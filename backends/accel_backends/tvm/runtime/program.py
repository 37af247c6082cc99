"""A loaded build: the plan's steps, bound to their kernels and their memory."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from accel import kv_cache
from accel.errors import UnsupportedError
from accel.protocol import Weight

from ..kernels.cache_append import CACHE
from .dtypes import torch_dtype
from .kernels import Kernels
from .library import OPERATORS
from .memory import Memory
from .notes import note
from .packing import Packer
from .plan import Plan, Step, View
from .table import Operand, Table
from .weights import Prepared, PreparedWeights

# An arena larger than this goes back to the system after each call.
KEPT_ARENA_BYTES = 32 * 2**20
# Python answers Ctrl-C only between native calls, so each ends after about this much work.
FLOPS_PER_CALL = 2**35


class Program:
    def __init__(self, plan: Plan, library: Path, shared: PreparedWeights) -> None:
        self.plan, self.kernels, self.library_share = plan, plan.kernel_names, plan.library_share
        self.working_bytes = plan.arena_bytes
        self._shared = shared
        self._library = Kernels(library) if library.exists() else None
        self._arena, self._scratch = Memory(plan.arena_bytes), Memory(0)
        self._inputs = {n: b for n, b in enumerate(plan.buffers) if b.kind == "input"}
        self._outputs = {view.buffer: _maker(plan, view) for view in plan.outputs}
        self._ends = {*self._inputs, *self._outputs}
        self._passing: dict[int, torch.Tensor] = {}
        self._aliases: list[Prepared] = []
        self._generation: int | None = None
        # The table's row for each step that is one of our templates.
        self._rows = {n: row for row, n in enumerate(_numbers(plan, _is_template))}
        self._cache_steps = _numbers(plan, lambda step: "cache" in step.attrs)
        self._pool: Callable[[], kv_cache.Pool | None] = lambda: None
        self._workers = 0
        self._calls: list[Callable[[], object] | Step] = []
        self._single_calls: list[Callable[[], object] | Step] = []
        self._views: dict[int, torch.Tensor] = {}
        self._patches: list[tuple[int, int, int]] = []
        with shared.lock, torch.inference_mode(False):
            self._prepared = shared.of(plan)
            if self._library and self._rows:
                self._fill_table(self._library.entry)

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        with self._shared.lock:
            if not (
                torch.is_grad_enabled()
                or torch.is_inference_mode_enabled()
                or torch.is_autocast_enabled("cpu")
            ):
                return self._run(weights, inputs)
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                return self._run(weights, inputs)

    def _run(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        workers = torch.get_num_threads()
        self._refresh(weights, workers)
        if workers != self._workers:
            self._bind(workers)
        try:
            self._take(inputs)
            if torch.autograd._profiler_enabled():
                for call, mark in zip(self._one_by_one(), self._marks, strict=True):
                    with mark:
                        call() if callable(call) else self._run_alone(call)
            else:
                for call in self._calls:
                    call() if callable(call) else self._run_alone(call)
            return [self._passing[number] for number in self._outputs]
        finally:
            self._passing.clear()
            if self.plan.arena_bytes > KEPT_ARENA_BYTES:
                self._arena.release()
                self._scratch.release()

    @functools.cached_property
    def _marks(self) -> list[AbstractContextManager[None]]:
        return [note(self.plan, step).mark() for step in self.plan.steps]

    def _refresh(self, weights: Mapping[str, Weight], workers: int) -> None:
        generation = self._shared.generation_of(weights)
        if generation != self._generation:
            packer = Packer(self._library, workers) if self._library else None
            self._shared.refresh(list(self._prepared.values()), weights, packer)
            self._aliases = [value for value in self._prepared.values() if value.is_alias]
            self._generation = generation
        elif self._aliases:
            self._shared.refresh(self._aliases, weights, None)

    def _take(self, inputs: Sequence[torch.Tensor]) -> None:
        """Point the kernels at this call's tensors."""
        for number, buffer in self._inputs.items():
            tensor = self._passing[number] = inputs[buffer.at].resolve_neg().contiguous()
            if not tensor.is_cpu or tensor.nbytes != buffer.bytes:  # Kernels trust its address.
                raise UnsupportedError(f"an input is on {tensor.device}, or of another size")
        for number, make in self._outputs.items():
            self._passing[number] = make()
        if self._cache_steps and (pool := kv_cache.current.get()) is not self._pool():
            self._pool = lambda: None
            for number in self._cache_steps:
                self._table.write(self._rows[number], self._operands(number, pool))
            self._pool = weakref.ref(pool)
        for number, cell, offset in self._patches:
            self._table.cells[cell] = self._passing[number].data_ptr() + offset

    def _fill_table(self, entry: int) -> None:
        steps = self.plan.steps
        firsts = {n: len(CACHE) * ("cache" in steps[n].attrs) for n in self._rows}
        calls = [(steps[n].attrs, firsts[n] + len(steps[n].args) + 1) for n in self._rows]
        self._table = Table(entry, calls)
        for number, row in self._rows.items():
            if not firsts[number]:
                self._table.write(row, self._operands(number))
            for at, view in enumerate((*steps[number].args, steps[number].out), firsts[number]):
                if view.buffer in self._ends:
                    self._patches.append((view.buffer, self._table.cell(row, at), 4 * view.offset))

    def _operands(self, number: int, pool: kv_cache.Pool | None = None) -> list[Operand]:
        step, operands = self.plan.steps[number], []
        if pool:
            tensors = *pool.layer(*step.attrs["cache"]), pool.mask[None], pool.tokens[None]
            operands = [(tensor.data_ptr(), tensor.stride()[:2]) for tensor in tensors]
        return operands + [
            (0 if view.buffer in self._ends else self._address(view), view.steps[:2])
            for view in (*step.args, step.out)
        ]

    def _bind(self, workers: int) -> None:
        words = max((step.attrs.get("scratch", 0) for step in self.plan.steps), default=0)
        self._workers, self._scratch = 0, Memory(4 * words * workers)
        self._calls = [self._call(steps, workers) for steps in _runs(self.plan)]
        self._single_calls, self._workers = [], workers

    def _one_by_one(self) -> list[Callable[[], object] | Step]:
        if not self._single_calls:
            steps = range(len(self.plan.steps))
            self._single_calls = [self._call(range(n, n + 1), self._workers) for n in steps]
        return self._single_calls

    def _call(self, steps: range, workers: int) -> Callable[[], object] | Step:
        if steps.start not in self._rows:
            return self.plan.steps[steps.start]
        rows = range(self._rows[steps.start], self._rows[steps.start] + len(steps))
        return self._table.bind(rows, self._scratch.bytes.data_ptr(), workers)

    def _run_alone(self, step: Step) -> None:
        if step.op != "kernel":
            value = OPERATORS[step.op](*map(self._tensor, step.args), **step.attrs)
            self._tensor(step.out).copy_(value)
        elif self._library:
            dense = map(self._tensor, (*step.args, step.out))
            flats = [tensor.view(-1) for tensor in dense]
            self._library.run_generated(step.attrs, flats)

    def _address(self, view: View) -> int:
        buffer = self.plan.buffers[view.buffer]
        memory = self._prepared[view.buffer].tensor if buffer.recipe else self._arena.bytes
        return memory.data_ptr() + buffer.at + 4 * view.offset

    def _flat(self, number: int) -> torch.Tensor:
        buffer = self.plan.buffers[number]
        if buffer.kind == "arena":
            return self._arena.bytes[buffer.at :][: buffer.bytes].view(torch_dtype(buffer.dtype))
        return self._prepared[number].tensor if buffer.recipe else self._passing[number]

    def _tensor(self, view: View) -> torch.Tensor:
        if (known := self._views.get(id(view))) is not None:
            return known
        flat, kind = self._flat(view.buffer), self.plan.buffers[view.buffer].kind
        if kind == "fixed":
            return flat
        tensor = flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset)
        if kind == "arena":
            self._views[id(view)] = tensor
        return tensor


def _maker(plan: Plan, view: View) -> Callable[[], torch.Tensor]:
    """Each output has a buffer of its own, which it fills."""
    dtype, cpu = torch_dtype(plan.buffers[view.buffer].dtype), torch.device("cpu")
    return functools.partial(torch.empty_strided, view.shape, view.strides, dtype=dtype, device=cpu)


def _is_template(step: Step) -> bool:
    return step.op == "kernel" and not step.attrs.get("generated")


def _numbers(plan: Plan, wanted: Callable[[Step], bool]) -> list[int]:
    return [number for number, step in enumerate(plan.steps) if wanted(step)]


def _runs(plan: Plan) -> Iterator[range]:
    """The steps in order, with templates that follow each other together."""
    start = flops = 0
    for stop, step in enumerate(plan.steps, 1):
        flops += step.attrs.get("flops", 0)
        pair = plan.steps[stop - 1 : stop + 1]
        if len(pair) < 2 or not all(map(_is_template, pair)) or flops > FLOPS_PER_CALL:
            yield range(start, stop)
            start, flops = stop, 0
