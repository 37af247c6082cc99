"""A loaded build: the plan's steps, bound to their kernels and their memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager

import torch

from accel.protocol import LossyLayer, Noise, Weight

from ...runtime.dtypes import torch_dtype
from ...runtime.kept import KeptResults, RecentBuilds
from ...runtime.library import OPERATORS
from ...runtime.memory import ArenaCache, Memory
from ...runtime.notes import note
from ...runtime.plan import Plan, Step
from ...runtime.weights import Prepared
from .halves import halving
from .kernels import Kernels
from .packing import Packer, Packers
from .places import Places
from .stored import StoredWeights, file_tests
from .streaming import Streams
from .tallies import MOST_THREADS, Tallies
from .templates import Templates, is_template, runs

# One step or a run of them, with the stage that it belongs to.
_Call = tuple[int | None, Callable[[], object] | Step]


class Program:
    def __init__(
        self,
        plan: Plan,
        library: Kernels | None,
        shared: StoredWeights,
        arenas: ArenaCache,
        recent: RecentBuilds,
        packers: Packers,
    ) -> None:
        self.plan, self.kernels, self.library_share = plan, plan.kernel_names, plan.library_share
        self._shared, self._arenas, self._packers = shared, arenas, packers
        self._kept, self._recent = KeptResults(plan), recent
        self._library = library
        self._call_bytes = _call_bytes(plan)
        self._scratch_bytes = 4 * max((x.attrs.get("scratch", 0) for x in plan.steps), default=0)
        self._scratch, self._workers = Memory(0), 0
        self._aliases: list[Prepared] = []
        self._file_tests: Collection[Callable[[], bool]] = ()
        self._generation: int | None = None
        self._calls: list[_Call] = []
        self._single_calls: list[_Call] = []
        self._templates: Templates | None = None
        with shared.lock, torch.inference_mode(False):
            self._prepared = shared.of(plan)
            self._places = Places(plan, self._prepared, arenas.take("arena", plan.arena_bytes))
            self._streams = Streams(plan, self._prepared, shared)
            self._tallies = Tallies(plan, self._prepared)
            if self._library and any(map(is_template, plan.steps)):
                self._templates = Templates(plan, self._places, self._tallies, self._library.entry)

    @property
    def lossy(self) -> list[LossyLayer]:
        return self._tallies.lossy

    @property
    def noises(self) -> list[Noise]:
        return self._tallies.noises

    @property
    def working_bytes(self) -> int:
        """The least that the next call can take, with the weights that no call has packed yet."""
        missing = self._streams.missing_bytes if self._generation is None else 0
        return self._call_bytes + self._scratch_bytes * torch.get_num_threads() + missing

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
        workers = min(torch.get_num_threads(), MOST_THREADS)
        if self._shared.generation_of(weights) != self._generation:
            # Another build may have mapped them, and reading a file cut short ends the process.
            self._file_tests = file_tests(self._prepared.values())
        if not all(test() for test in self._file_tests):
            self._shared.forget_changed_files()
        self._refresh(weights, workers)
        if workers != self._workers:
            self._bind(workers)
        self._arenas.before_call(self._places.arena, self._scratch)
        try:
            outputs = self._places.begin_call(inputs)
            skipped = self._recall() if self.plan.stages else ()
            self._tallies.clear()
            if self._templates:
                self._templates.set_addresses()
            if torch.autograd._profiler_enabled():
                for (stage, call), mark in zip(self._one_by_one(), self._marks, strict=True):
                    if stage not in skipped:
                        with mark:
                            call() if callable(call) else self._run_alone(call)
            else:
                for stage, call in self._calls:
                    if stage not in skipped:
                        call() if callable(call) else self._run_alone(call)
            if all(test() for test in self._file_tests):
                self._tallies.enforce(outputs)
                self._kept.end_call()
                return outputs
        finally:
            self._places.per_call.clear()
            self._arenas.after_call(self._places.arena, self._scratch)
        return self._run(weights, inputs)  # A file of packed weights changed during the call.

    def _recall(self) -> set[int]:
        self._recent.use(self._kept)
        return self._kept.begin_call(self._places.per_call)

    @functools.cached_property
    def _marks(self) -> list[AbstractContextManager[None]]:
        return [note(self.plan, step).mark() for step in self.plan.steps]

    def _refresh(self, weights: Mapping[str, Weight], workers: int) -> None:
        generation = self._shared.generation_of(weights)
        if generation != self._generation:
            self._kept.clear()
            packer = Packer(self._library, self._packers) if self._library else None
            if self._library and self._templates:
                self._streams.choose(weights, self._call_bytes, self._templates, self._arenas)
                repacker = Packer(self._library, self._packers, repeated=True)
                self._streams.follow(repacker, weights, self._templates)
            kept = {n: x for n, x in self._prepared.items() if n not in self._streams.buffers}
            self._shared.map(kept.values(), weights, packer)
            self._shared.refresh(kept.values(), weights, packer)
            self._file_tests = file_tests(kept.values())
            if self._templates:
                self._templates.bind_weights(kept)
            self._aliases = [value for value in self._prepared.values() if value.is_alias]
            self._tallies.prepare(workers)
            self._generation = generation
        elif self._aliases:
            self._shared.refresh(self._aliases, weights, None)

    def _bind(self, workers: int) -> None:
        self._workers = 0
        self._scratch = self._arenas.take("scratch", self._scratch_bytes * workers)
        self._calls = [self._call(steps, workers) for steps in runs(self.plan)]
        self._tallies.prepare(workers)
        self._single_calls, self._workers = [], workers

    def _one_by_one(self) -> list[_Call]:
        if not self._single_calls:
            steps = range(len(self.plan.steps))
            self._single_calls = [self._call(range(n, n + 1), self._workers) for n in steps]
        return self._single_calls

    def _call(self, steps: range, workers: int) -> _Call:
        first, stage = self.plan.steps[steps.start], self.plan.stage_of[steps.start]
        if not (self._templates and is_template(first)):
            return stage, first
        call = self._templates.bind(steps, self._scratch.bytes.data_ptr(), workers)
        if "halvable" in first.attrs:
            call = halving(self.plan, steps.start, self._places, self._templates, call)
        return stage, call

    def _run_alone(self, step: Step) -> None:
        *args, out = map(self._places.tensor, (*step.args, step.out))
        if step.op != "kernel":
            out.copy_(OPERATORS[step.op](*args, **step.attrs))
            self._tallies.note(step, out)
        elif self._library:
            self._library.run_generated(step.attrs, [each.view(-1) for each in (*args, out)])


def _call_bytes(plan: Plan) -> int:
    """PyTorch's operators compute a result elsewhere, and it is then copied into its place."""
    outs = (step.out for step in plan.steps if step.op not in ("kernel", "copy"))
    copied = (math.prod(x.shape) * torch_dtype(plan.buffers[x.buffer].dtype).itemsize for x in outs)
    outputs = sum(buffer.bytes for buffer in plan.buffers if buffer.kind in ("output", "kept"))
    return plan.arena_bytes + outputs + max(copied, default=0)
