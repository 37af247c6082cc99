"""A loaded build on a GPU.

The first call goes step by step, and times each product against its rival in PyTorch. After it,
each run of kernels whose memory is the same in every call is one CUDA graph. Steps that touch the
caller's tensors are launched on their own, so that those need no copy. Under a profiler every
step is, since a graph hides which of them a kernel belongs to.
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
from ...runtime.library import OPERATORS
from ...runtime.notes import note
from ...runtime.plan import Plan, Step, View
from . import driver, rivals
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
        self._ends = [(n, b) for n, b in enumerate(plan.buffers) if b.kind in ("input", "output")]
        self._passing: dict[int, Memory] = {}
        self._lent: set[int] = set()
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
                self._passing = self._inputs_and_outputs(inputs)
                if self._recorded_for != session.arenas:
                    self._run_and_record()
                elif torch.autograd._profiler_enabled():
                    self._run_marked()
                else:
                    for part in self._schedule:
                        part() if callable(part) else self._take(part)
                return [self._tensor(view).to(session.home) for view in self.plan.outputs]
            finally:
                self._passing = {}

    def _inputs_and_outputs(self, inputs: Sequence[torch.Tensor]) -> dict[int, Memory]:
        memory = {}
        for number, buffer in self._ends:
            if buffer.kind == "input":
                memory[number] = self._device.adopt(inputs[buffer.at].detach())
            else:
                memory[number] = self._device.allocate(buffer.bytes)
        return memory

    def _run_and_record(self) -> None:
        steps, self._schedule, self._recorded_for = self.plan.steps, [], None
        for number, step in enumerate(steps):
            if self._session.rivals and step.attrs.get("rival") and self._rival_wins(step):
                self._lent.add(number)
            self._take([number])
        total = sum(step.attrs["flops"] for step in steps if step.op == "kernel")
        lent = sum(steps[number].attrs["flops"] for number in self._lent) / max(total, 1)
        self.library_share = self.plan.library_share + (1 - self.plan.library_share) * lent

        def is_steady(number: int) -> bool:
            return steps[number].op == "kernel" and self.plan.is_steady(steps[number])

        runs = [
            (steady, list(run)) for steady, run in itertools.groupby(range(len(steps)), is_steady)
        ]
        calls: list[Call] = [functools.partial(self._take, run) for steady, run in runs if steady]
        recorded = self._session.record(calls)
        # Holding our own bound methods would delay the freeing of the GPU's memory.
        graphs = iter(recorded if recorded is not calls else ())
        self._schedule = [next(graphs, run) if steady else run for steady, run in runs]
        self._recorded_for = self._session.arenas

    def _run_marked(self) -> None:
        # A PyTorch that cannot see the GPU can neither time its kernels nor measure its peak.
        is_unseen = not self._device.shares_memory
        if not self._marks:
            notes = (note(self.plan, s, n in self._lent) for n, s in enumerate(self.plan.steps))
            self._marks = [(replace(n, arithmetic="") if is_unseen else n).mark() for n in notes]
        for number, mark in enumerate(self._marks):
            with mark:
                self._take([number])
                if is_unseen:
                    self._device.synchronize()

    def _rival_wins(self, step: Step) -> bool:
        key = repr((step.attrs, [view.strides for view in step.args]))
        ours, theirs = (functools.partial(run, step) for run in (self._ours, self._theirs))
        return self._session.rival_wins(key, ours, theirs)

    def _take(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            step = self.plan.steps[number]
            if step.op != "kernel":
                value = OPERATORS[step.op](*map(self._tensor, step.args), **step.attrs)
                self._device.write(self._place(step.out), value)
            elif number in self._lent:
                self._theirs(step)
            else:
                self._ours(step)

    def _ours(self, step: Step) -> None:
        self._launch(step.attrs, [self._place(view) for view in (*step.args, step.out)])

    def _theirs(self, step: Step) -> None:
        form, out = step.attrs["rival"], self._place(step.out)
        if form["op"] == "attention":
            q, k, v = map(self._tensor, step.args)
            self._device.write(out, rivals.attention(q, k, v, form))
            return
        product = rivals.layer(self._tensor(step.args[0]), self._tensor(step.args[1]), form)
        memory, (_, pixels, width) = self._device.adopt(product), product.shape
        parts = [
            Place(
                memory, at * product.itemsize, product.dtype, out.shape, (pixels * width, width, 1)
            )
            for at in range(0, width, form["columns"])
        ]
        self._launch(form["then"], [*map(self._place, step.args[2:]), *parts, out])

    def _launch(self, launch: Mapping[str, Any], places: Sequence[Place]) -> None:
        strides = [p.strides[axis] * (p.shape[axis] > 1) for p in places for axis in (0, 1)]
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
            memory = self._passing[view.buffer]
        assert memory is not None
        return Place(memory, at, dtype, view.shape, view.strides)

    def _tensor(self, view: View) -> torch.Tensor:
        if self.plan.buffers[view.buffer].kind == "fixed":
            return self._prepared[view.buffer].tensor
        return self._device.read(self._place(view))
