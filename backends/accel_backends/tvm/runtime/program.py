"""A loaded build: the plan's steps, bound to their kernels and their memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from accel import kv_cache
from accel.protocol import Weight

from .dtypes import torch_dtype
from .kernels import Kernels, Operand
from .library import OPERATORS
from .memory import Memory
from .notes import note
from .packing import Packer
from .plan import Buffer, Plan, Step, View
from .threads import worker_count
from .weights import Prepared, PreparedWeights

# An arena larger than this goes back to the system after each call.
KEPT_ARENA_BYTES = 32 * 2**20
# An input or output up to this size is copied sooner than a step is bound to it.
STAGED_BYTES = 2**18

# None stands for a step that is bound anew in each call.
Calls = list[Callable[[], object] | None]


class Program:
    def __init__(self, plan: Plan, library: Path, shared: PreparedWeights) -> None:
        self.plan = plan
        self.library_share = plan.library_share
        self._shared = shared
        self._library = Kernels(library) if library.exists() else None
        self._arena = Memory(plan.arena_bytes)
        self._scratch = Memory(0)
        ends = {n: b for n, b in enumerate(plan.buffers) if b.kind in ("input", "output")}
        self._unstaged = {n: b for n, b in ends.items() if b.bytes > STAGED_BYTES}
        with shared.lock, torch.inference_mode(False):
            self._prepared = shared.of(plan)
            self._staged = {n: _empty(b) for n, b in ends.items() if n not in self._unstaged}
            self._results = [
                self._tensor(view) if view.buffer in self._staged else view for view in plan.outputs
            ]
        self._inputs = {b.at: self._staged[n] for n, b in ends.items() if _is_staged_input(b)}
        self.kernels = plan.kernel_names
        self._passing: dict[int, torch.Tensor] = {}
        self._calls: Calls = []
        self._reads_cache = any("cache" in step.attrs for step in plan.steps)
        self._cache_calls: WeakKeyDictionary[kv_cache.Pool, Calls] = WeakKeyDictionary()
        self._workers = 0
        self._aliases: list[Prepared] = []
        self._generation: int | None = None

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        with self._shared.lock:
            # Entering these modes takes as long as a small call does.
            casts = torch.is_autocast_enabled("cpu")
            if not (casts or torch.is_grad_enabled() or torch.is_inference_mode_enabled()):
                return self._run(weights, inputs)
            uncast = torch.autocast("cpu", enabled=False) if casts else nullcontext()
            with torch.inference_mode(False), torch.no_grad(), uncast:
                return self._run(weights, inputs)

    def _run(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        workers = worker_count() if self._library else 1
        self._refresh(weights, workers)
        if workers != self._workers:
            self._bind_all(workers)
        try:
            self._take(inputs)
            calls = self._calls_on(kv_cache.current.get()) if self._reads_cache else self._calls
            if torch.autograd._profiler_enabled():
                for step, call, mark in zip(self.plan.steps, calls, self._marks, strict=True):
                    call = call or self._bind(step, workers)
                    with mark:
                        call()
            else:
                for step, call in zip(self.plan.steps, calls, strict=True):
                    (call or self._bind(step, workers))()
            return [self._tensor(x) if isinstance(x, View) else x.clone() for x in self._results]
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
        for at, staged in self._inputs.items():
            if staged.shape != inputs[at].shape:  # The plan knows only its size.
                staged = self._inputs[at] = staged.view(inputs[at].shape)
            staged.copy_(inputs[at])
        for number, buffer in self._unstaged.items():
            if buffer.kind == "input":
                self._passing[number] = inputs[buffer.at].detach().contiguous().view(buffer.size)
            else:
                self._passing[number] = _empty(buffer)

    def _bind_all(self, workers: int) -> None:
        """Bind once each step whose memory is the same in every call."""
        words = max((step.attrs.get("scratch", 0) for step in self.plan.steps), default=0)
        self._workers = 0
        self._scratch = Memory(4 * words * workers)
        self._cache_calls.clear()
        self._calls = [
            None if "cache" in step.attrs else self._bind_if_steady(step, workers)
            for step in self.plan.steps
        ]
        self._workers = workers

    def _calls_on(self, pool: kv_cache.Pool) -> Calls:
        """With the steps that use a KV cache bound too, for as long as that lives."""
        if pool not in self._cache_calls:
            self._cache_calls[pool] = [
                call or self._bind_if_steady(step, self._workers)
                for step, call in zip(self.plan.steps, self._calls, strict=True)
            ]
        return self._cache_calls[pool]

    def _bind_if_steady(self, step: Step, workers: int) -> Callable[[], object] | None:
        buffers = (view.buffer for view in (*step.args, step.out))
        return self._bind(step, workers) if self._unstaged.keys().isdisjoint(buffers) else None

    def _bind(self, step: Step, workers: int) -> Callable[[], object]:
        if step.op != "kernel":
            operator, out = (
                functools.partial(OPERATORS[step.op], **step.attrs),
                self._tensor(step.out),
            )
            # A fixed value becomes another tensor when its weights change.
            args = [
                self._prepared[view.buffer] if self._is_fixed(view) else self._tensor(view)
                for view in step.args
            ]
            return lambda: out.copy_(
                operator(*[x.tensor if isinstance(x, Prepared) else x for x in args])
            )
        assert self._library
        operands = _cache_operands(*step.attrs["cache"]) if "cache" in step.attrs else []
        operands += [
            (self._flat(view.buffer)[view.offset :], view.steps[:2])
            for view in (*step.args, step.out)
        ]
        scratch = self._scratch.bytes.view(torch.float32)
        return self._library.bind(step.attrs, operands, scratch, workers)

    def _is_fixed(self, view: View) -> bool:
        return self.plan.buffers[view.buffer].kind == "fixed"

    def _flat(self, number: int) -> torch.Tensor:
        buffer = self.plan.buffers[number]
        if buffer.kind == "arena":
            return self._arena.bytes[buffer.at :][: buffer.bytes].view(torch_dtype(buffer.dtype))
        if buffer.recipe:
            return self._prepared[number].tensor
        return self._staged[number] if number in self._staged else self._passing[number]

    def _tensor(self, view: View) -> torch.Tensor:
        flat = self._flat(view.buffer)
        return flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset)


def _cache_operands(*layer: int) -> list[Operand]:
    pool = kv_cache.current.get()
    tensors = *pool.layer(*layer), pool.mask[None], pool.tokens.view(torch.float32)[None]
    return [(tensor.view(-1), tensor.stride()[:2]) for tensor in tensors]


def _empty(buffer: Buffer) -> torch.Tensor:
    return torch.empty(buffer.size, dtype=torch_dtype(buffer.dtype), device="cpu")


def _is_staged_input(buffer: Buffer) -> bool:
    return buffer.kind == "input" and buffer.bytes <= STAGED_BYTES
