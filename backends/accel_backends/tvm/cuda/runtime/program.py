"""A loaded build on a GPU.

The first call goes step by step. After it, each run of kernels whose memory is the same in every
call is one CUDA graph. Steps that touch the caller's tensors are launched on their own, so that
those need no copy. Under a profiler every step is launched on its own, since a graph hides which
step a kernel belongs to.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from accel.protocol import Context, Weight

from ...runtime.dtypes import torch_dtype
from ...runtime.library import OPERATORS
from ...runtime.notes import note
from ...runtime.plan import Buffer, Plan, Step, View
from . import races
from .device import Call, Memory, Place
from .launcher import Launcher
from .session import Session
from .stages import Stages
from .weights import OnDevice

# Steps of one stage, if any: as a graph, or as their numbers, to take one by one.
_Part = tuple[int | None, Call | list[int]]


class CudaProgram:
    def __init__(self, plan: Plan, kernels: Path, session: Session, context: Context) -> None:
        self.plan, self._session, self._device = plan, session, session.device
        self._launcher = Launcher(plan, kernels, session.workspace)
        with self._active():
            self._prepared = cast(dict[int, OnDevice], session.weights.of(plan))
            self._on_library = races.library_steps(plan, self._launcher, session, context)
            kept = [(n, b) for n, b in enumerate(plan.buffers) if b.kind == "kept"]
            self._kept = {n: self._device.allocate(buffer.bytes) for n, buffer in kept}
        flops = [step.attrs["flops"] if step.op == "kernel" else 0 for step in plan.steps]
        share = sum(flops[number] for number in self._on_library) / max(sum(flops), 1)
        self.library_share = plan.library_share + (1 - plan.library_share) * share
        self.kernels = plan.kernel_names
        self._io = [(n, b) for n, b in enumerate(plan.buffers) if b.kind in ("input", "output")]
        self._per_call: dict[int, Memory] = {}
        self._stages, self._schedule = Stages(plan), list[_Part]()
        self._recorded_for: list[int] | None = None
        self._marks: list[AbstractContextManager[None]] = []

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        session = self._session
        with self._active():
            session.weights.refresh(list(self._prepared.values()), weights, None)
            session.workspace.reserve(self.plan.arena_bytes, self._launcher.scratch_bytes)
            try:
                self._per_call = {n: self._memory_for(b, inputs) for n, b in self._io} | self._kept
                skipped = self._stages.begin_call(inputs, session.weights.generation_of(weights))
                if self._recorded_for != (addresses := self._addresses()):
                    self._schedule, self._recorded_for = [], None
                    self._schedule, self._recorded_for = self._run_and_record(), addresses
                elif torch.autograd._profiler_enabled():
                    self._run_marked(skipped)
                else:
                    for stage, part in self._schedule:
                        if stage not in skipped:
                            part() if callable(part) else self._run_steps(part)
                self._stages.end_call()
                return [self._tensor(view).to(session.home) for view in self.plan.outputs]
            finally:
                self._per_call = {}

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        with (
            self._session.weights.lock,
            self._device.active(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._device.compute.type, enabled=False),
        ):
            yield

    def _addresses(self) -> list[int]:
        """What the graphs hold for."""
        memories = [each.memory for each in self._prepared.values() if each.memory is not None]
        return [self._session.workspace.moves, *(memory.data_ptr() for memory in memories)]

    def _memory_for(self, buffer: Buffer, inputs: Sequence[torch.Tensor]) -> Memory:
        if buffer.kind == "input":
            return self._device.adopt(inputs[buffer.at].detach())
        return self._device.allocate(buffer.bytes)

    def _run_and_record(self) -> list[_Part]:
        numbers = range(len(self.plan.steps))
        self._run_steps(numbers)
        parts: list[_Part] = []
        groups = itertools.groupby(
            numbers, lambda n: (self.plan.stage_of[n], self._is_recordable(n))
        )
        for (stage, is_recordable), group in groups:
            steps = list(group)
            run = functools.partial(self._run_steps, steps)
            parts.append((stage, self._device.record(run) if is_recordable else steps))
        return parts

    def _is_recordable(self, number: int) -> bool:
        """A graph can hold only kernels whose memory is the same in every call."""
        step = self.plan.steps[number]
        kinds = {self.plan.buffers[view.buffer].kind for view in (*step.args, step.out)}
        return (
            self._session.cuda_graphs
            and step.op == "kernel"
            and kinds <= {"arena", "kept", "packed"}
        )

    def _run_marked(self, skipped: set[int]) -> None:
        # A PyTorch that cannot see the GPU can neither time its kernels nor measure its peak.
        is_bare = not self._device.shares_memory
        if not self._marks:
            steps = enumerate(self.plan.steps)
            notes = (note(self.plan, step, n in self._on_library) for n, step in steps)
            self._marks = [(replace(n, arithmetic="") if is_bare else n).mark() for n in notes]
        for number, mark in enumerate(self._marks):
            if self.plan.stage_of[number] in skipped:
                continue
            with mark:
                self._run_steps([number])
                if is_bare:
                    self._device.synchronize()

    def _run_steps(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            step = self.plan.steps[number]
            if step.op != "kernel":
                self._device.write(self._place(step.out), self._operator(step))
            else:
                run = self._launcher.theirs if number in self._on_library else self._launcher.ours
                run(step.attrs, [self._place(view) for view in (*step.args, step.out)])

    def _operator(self, step: Step) -> torch.Tensor:
        args = [self._tensor(view) for view in step.args]
        if step.op.endswith("attend"):  # The KV cache is the caller's, on its own device.
            args = [arg.to(self._session.home) for arg in args]
        return OPERATORS[step.op](*args, **step.attrs)

    def _place(self, view: View) -> Place:
        buffer = self.plan.buffers[view.buffer]
        dtype = torch_dtype(buffer.dtype)
        at = view.offset * dtype.itemsize
        if buffer.kind == "arena":
            memory, at = self._session.workspace.arena, buffer.at + at
        elif buffer.kind == "packed":
            memory = self._prepared[view.buffer].memory
        else:
            memory = self._per_call[view.buffer]
        assert memory is not None
        return Place(memory, at, dtype, view.shape, view.strides)

    def _tensor(self, view: View) -> torch.Tensor:
        if self.plan.buffers[view.buffer].kind == "fixed":
            return self._prepared[view.buffer].tensor
        return self._device.read(self._place(view))
