"""A loaded build on a GPU.

The first call goes step by step, and times each product against PyTorch's kernel. After it, each
run of kernels whose memory is the same in every call is one CUDA graph. Steps that touch the
caller's tensors are launched on their own, so that those need no copy. Under a profiler every
step is launched on its own, since a graph hides which step a kernel belongs to.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accel.protocol import Weight

from ...runtime.dtypes import torch_dtype
from ...runtime.layout import broadcast_strides
from ...runtime.library import OPERATORS
from ...runtime.notes import note
from ...runtime.plan import Buffer, Plan, Step, View
from . import driver, library_kernels
from .device import Call, Memory, Place
from .session import Session

SUFFIX = ".fatbin"


class CudaProgram:
    def __init__(self, plan: Plan, kernels: Path, session: Session) -> None:
        self.plan, self._session, self._device = plan, session, session.device
        self.kernels, self.library_share = plan.kernel_names, plan.library_share
        self._functions = {
            path.stem: self._device.context.function(path.stem, path.read_bytes())
            for path in kernels.glob(f"*{SUFFIX}")
        }
        with session.weights.lock, self._device.active(), torch.inference_mode(False):
            self._prepared = session.weights.of(plan)
        self._io = [(n, b) for n, b in enumerate(plan.buffers) if b.kind in ("input", "output")]
        self._per_call: dict[int, Memory] = {}
        # The steps on which PyTorch's kernel is faster than ours.
        self._on_library: set[int] = set()
        # A graph, or the numbers of steps to take one by one.
        self._schedule: list[Call | list[int]] = []
        self._recorded_for: int | None = None
        self._marks: list[AbstractContextManager[None]] = []

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        session = self._session
        with (
            session.weights.lock,
            self._device.active(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._device.compute.type, enabled=False),
        ):
            session.weights.refresh(list(self._prepared.values()), weights, None)
            session.reserve(self.plan.arena_bytes)
            try:
                self._per_call = {n: self._memory_for(b, inputs) for n, b in self._io}
                if self._recorded_for != session.arenas:
                    self._run_and_record()
                elif torch.autograd._profiler_enabled():
                    self._run_marked()
                else:
                    for part in self._schedule:
                        part() if callable(part) else self._run_steps(part)
                return [self._tensor(view).to(session.home) for view in self.plan.outputs]
            finally:
                self._per_call = {}

    def _memory_for(self, buffer: Buffer, inputs: Sequence[torch.Tensor]) -> Memory:
        if buffer.kind == "input":
            return self._device.adopt(inputs[buffer.at].detach())
        return self._device.allocate(buffer.bytes)

    def _run_and_record(self) -> None:
        steps, session = self.plan.steps, self._session
        self._schedule, self._recorded_for = [], None
        for number, step in enumerate(steps):
            if session.library_kernels and step.attrs.get("library") and self._library_wins(step):
                self._on_library.add(number)
            self._run_steps([number])
        total = sum(step.attrs["flops"] for step in steps if step.op == "kernel")
        share = sum(steps[number].attrs["flops"] for number in self._on_library) / max(total, 1)
        self.library_share = self.plan.library_share + (1 - self.plan.library_share) * share
        groups = itertools.groupby(range(len(steps)), self._is_recordable)
        runs = [(recordable, list(run)) for recordable, run in groups]
        calls: list[Call] = [functools.partial(self._run_steps, run) for ok, run in runs if ok]
        graphs = iter(self._device.record(calls) if calls else ())
        self._schedule = [next(graphs) if recordable else run for recordable, run in runs]
        self._recorded_for = session.arenas

    def _is_recordable(self, number: int) -> bool:
        """A graph can hold only kernels whose memory is the same in every call."""
        step = self.plan.steps[number]
        kinds = {self.plan.buffers[view.buffer].kind for view in (*step.args, step.out)}
        return self._session.cuda_graphs and step.op == "kernel" and kinds <= {"arena", "packed"}

    def _run_marked(self) -> None:
        # A PyTorch that cannot see the GPU can neither time its kernels nor measure its peak.
        is_bare = not self._device.shares_memory
        if not self._marks:
            steps = enumerate(self.plan.steps)
            notes = (note(self.plan, step, n in self._on_library) for n, step in steps)
            self._marks = [(replace(n, arithmetic="") if is_bare else n).mark() for n in notes]
        for number, mark in enumerate(self._marks):
            with mark:
                self._run_steps([number])
                if is_bare:
                    self._device.synchronize()

    def _library_wins(self, step: Step) -> bool:
        key = repr((step.attrs, [view.strides for view in step.args]))
        calls = (functools.partial(run, step) for run in (self._run_kernel, self._run_library))
        return self._session.library_wins(key, *calls)

    def _run_steps(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            step = self.plan.steps[number]
            if step.op != "kernel":
                value = OPERATORS[step.op](*map(self._tensor, step.args), **step.attrs)
                self._device.write(self._place(step.out), value)
            elif number in self._on_library:
                self._run_library(step)
            else:
                self._run_kernel(step)

    def _run_kernel(self, step: Step) -> None:
        self._launch(step.attrs, [self._place(view) for view in (*step.args, step.out)])

    def _run_library(self, step: Step) -> None:
        form, out = step.attrs["library"], self._place(step.out)
        if form["op"] == "attention":
            q, k, v = map(self._tensor, step.args)
            self._device.write(out, library_kernels.attention(q, k, v, form))
            return
        weights, x = map(self._tensor, step.args[:2])
        product = library_kernels.layer(weights, x, form)
        memory, (_, pixels, width) = self._device.adopt(product), product.shape
        parts = [
            Place(
                memory, at * product.itemsize, product.dtype, out.shape, (pixels * width, width, 1)
            )
            for at in range(0, width, form["columns"])
        ]
        self._launch(form["then"], [*map(self._place, step.args[2:]), *parts, out])

    def _launch(self, launch: Mapping[str, Any], places: Sequence[Place]) -> None:
        strides = [n for p in places for n in broadcast_strides(p.shape, p.strides)[:2]]
        driver.launch(
            self._functions[launch["symbol"]],
            launch["blocks"],
            launch["threads"],
            self._device.stream(),
            [place.address for place in places],
            [*launch["numbers"], *strides],
        )

    def _place(self, view: View) -> Place:
        buffer = self.plan.buffers[view.buffer]
        dtype = torch_dtype(buffer.dtype)
        at = view.offset * dtype.itemsize
        if buffer.kind == "arena":
            memory, at = self._session.arena, buffer.at + at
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
