"""A loaded build: the plan's steps, bound to their kernels and their memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from accel.protocol import Weight

from .dtypes import torch_dtype
from .kernels import Kernels
from .library import OPERATORS
from .memory import Memory
from .packing import Packer
from .plan import Plan, Step, View
from .threads import worker_count
from .weights import PreparedWeights

# An arena larger than this goes back to the system after each call.
KEPT_ARENA_BYTES = 32 * 2**20


class Program:
    def __init__(self, plan: Plan, library: Path, shared: PreparedWeights) -> None:
        self.plan = plan
        self.library_share = plan.library_share
        self._shared = shared
        self._library = Kernels(library) if library.exists() else None
        self._arena = Memory(plan.arena_bytes)
        self._scratch = Memory(0)
        with shared.lock, torch.inference_mode(False):
            self._prepared = shared.of(plan)
        self.kernels = plan.kernel_names
        self._passing: dict[int, torch.Tensor] = {}
        self._calls: list[Callable[[], object] | None] = []
        self._workers = 0

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        with (
            self._shared.lock,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            workers = worker_count() if self._library else 1
            self._refresh(weights, workers)
            if workers != self._workers:
                self._bind_all(workers)
            try:
                self._passing = self._inputs_and_outputs(inputs)
                for step, call in zip(self.plan.steps, self._calls, strict=True):
                    (call or self._bind(step, workers))()
                return [self._tensor(view) for view in self.plan.outputs]
            finally:
                self._passing = {}
                if self.plan.arena_bytes > KEPT_ARENA_BYTES:
                    self._arena.release()
                    self._scratch.release()

    def _refresh(self, weights: Mapping[str, Weight], workers: int) -> None:
        packer = Packer(self._library, workers) if self._library else None
        self._shared.refresh(list(self._prepared.values()), weights, packer)

    def _inputs_and_outputs(self, inputs: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        tensors = {}
        for number, buffer in enumerate(self.plan.buffers):
            if buffer.kind == "input":
                tensors[number] = inputs[buffer.at].detach().contiguous().view(buffer.size)
            elif buffer.kind == "output":
                dtype = torch_dtype(buffer.dtype)
                tensors[number] = torch.empty(buffer.size, dtype=dtype, device="cpu")
        return tensors

    def _bind_all(self, workers: int) -> None:
        """Bind once each step whose memory is the same in every call."""
        words = max((step.attrs.get("scratch", 0) for step in self.plan.steps), default=0)
        self._workers = 0
        self._scratch = Memory(4 * words * workers)
        self._calls = [
            self._bind(step, workers) if self.plan.is_steady(step) else None
            for step in self.plan.steps
        ]
        self._workers = workers

    def _bind(self, step: Step, workers: int) -> Callable[[], object]:
        if step.op != "kernel":
            args, out = [self._tensor(view) for view in step.args], self._tensor(step.out)
            return lambda: out.copy_(OPERATORS[step.op](*args, **step.attrs))
        assert self._library
        operands = [
            (self._flat(view.buffer)[view.offset :], view.steps[:2])
            for view in (*step.args, step.out)
        ]
        scratch = self._scratch.bytes.view(torch.float32)
        return self._library.bind(step.attrs, operands, scratch, workers)

    def _flat(self, number: int) -> torch.Tensor:
        buffer = self.plan.buffers[number]
        if buffer.kind == "arena":
            return self._arena.bytes[buffer.at :][: buffer.bytes].view(torch_dtype(buffer.dtype))
        return self._prepared[number].tensor if buffer.recipe else self._passing[number]

    def _tensor(self, view: View) -> torch.Tensor:
        flat = self._flat(view.buffer)
        if self.plan.buffers[view.buffer].kind == "fixed":
            return flat
        return flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset)
