"""One contender's copy of the model, in its own process."""

from __future__ import annotations

import contextlib
import copy
import gc
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from accel import api
from accel.dispatch.records import Record
from accel.dispatch.rehearsal import rehearse
from accel.dispatch.runner import runners_of
from accel.model import calling
from accel.model.components import find_components, is_generation
from accel.support import timing
from accel.tools import validation
from accel.tools.benchmarking.contenders import BASELINE, Contender
from accel.tools.benchmarking.outputs import Output
from accel.tools.benchmarking.schema import Method
from accel.tools.benchmarking.stopwatch import Sample, Stopwatch
from accel.tools.benchmarking.transfer import SavedModel

# A turn's first call finds the processor's caches cold, so a short call is repeated.
_TURN_SECONDS, _TURN_CALLS = 0.25, 50
_LARGEST_KEPT_BYTES = 31 * 2**20
_FLUSH_BYTES = 512 * 2**20
COUNTS = ("builds", "cache_hits", "compiled_calls", "eager_calls")


@dataclass(frozen=True)
class Preparation:
    build_seconds: float | None
    warmup_seconds: float
    peak_bytes: int
    output: Output


@dataclass(frozen=True)
class Usage:
    peak_bytes: int
    records: dict[str, Record]  # With the counts of one case alone.


class Worker:
    """Its methods are called in order: `load` once, and the others for each case."""

    def load(self, saved: SavedModel, contender: Contender, method: Method) -> None:
        self._contender, self._method, self._device = contender, method, saved.device
        _warm_up_allocator()
        self._model, self._examples, self._vary = saved.load()
        modules = find_components(self._model)
        weights = [weight for module in modules.values() for weight in module.parameters()]
        self._own_dtype = max(weights, key=torch.numel).dtype if weights else torch.float32
        if dtype := contender.dtype:
            self._model.to(dtype)
            self._examples = tree_map_only(
                torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, self._examples
            )
        self._set_up = 0.0
        if prepare := contender.prepare:
            self._set_up += timing.timed(lambda: prepare(self._model))[1]
            modules = find_components(self._model)
        if (arguments := contender.compile) is not None:
            self._set_up += timing.timed(
                lambda: api.compile(self._model, **arguments, work_dir=saved.work_dir)
            )[1]
        self._runners = runners_of(modules)
        self._stopwatch = Stopwatch(self._model, self._device)
        size = _FLUSH_BYTES if method.flush_cache else 0
        self._flusher = torch.zeros(size, dtype=torch.uint8, device=self._device)

    def prepare(self, case: int) -> Preparation:
        """Build and warm up."""
        self._example = example = self._examples[case]
        self._calls, contender = 0, self._contender
        self._earlier = {name: copy.copy(each.record) for name, each in self._runners.items()}
        if contender.name == BASELINE:  # It goes first, and checks the call for all.
            validation.require_sensible(self._model, example)
            validation.require_memory(self._model, [example], compiled=False)
        if contender.compile is not None:
            self._set_up += timing.timed(lambda: rehearse(self._model, example))[1]
        build, self._set_up = self._set_up or None, 0.0

        logits = self._stopwatch.keep_next_logits() if is_generation(self._model, example) else None
        noise = _NoiseInDtype(self._own_dtype) if contender.dtype else contextlib.nullcontext()
        with noise, calling.blaming_the_example(self._model):
            result, first = self._run()
        output = Output.of(self._model, example, result, logits)
        del result
        warmup = first.seconds + sum(self._run()[1].seconds for _ in range(self._method.warmup - 1))
        gc.collect()
        peak = timing.peak_bytes(self._device) - self._flusher.nbytes
        timing.reset_peak(self._device)
        _wait_until_idle()
        return Preparation(build, warmup, peak, output)

    def turn(self) -> list[Sample]:
        samples: list[Sample] = []
        end = time.perf_counter() + _TURN_SECONDS
        while not samples or (len(samples) < _TURN_CALLS and time.perf_counter() < end):
            if self._method.flush_cache:
                self._flusher.add_(1)  # Filling it could bypass the caches.
            samples.append(self._run()[1])
        _wait_until_idle()
        return samples

    def usage(self) -> Usage:
        records = {name: copy.copy(each.record) for name, each in self._runners.items()}
        for name, record in records.items():
            for count in COUNTS:
                setattr(record, count, getattr(record, count) - getattr(self._earlier[name], count))
        return Usage(timing.peak_bytes(self._device) - self._flusher.nbytes, records)

    def _run(self) -> tuple[Any, Sample]:
        example, kept = self._example, {}
        if self._vary:
            self._calls += 1
            changed = self._vary(example, self._calls)
            kept = {k: v for k, v in example.items() if torch.is_tensor(v) and k not in changed}
            example = {**example, **changed}
        plain = self._contender.plain_attention
        with sdpa_kernel(SDPBackend.MATH) if plain else contextlib.nullcontext():
            return self._stopwatch.run(example, self._method.seed, kept)


class _NoiseInDtype(TorchFunctionMode):
    """A seed gives other noise in another dtype, and so a picture that cannot be compared."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.randn and kwargs.get("dtype") is not None:
            return function(*args, **kwargs | {"dtype": self._dtype}).to(kwargs["dtype"])
        return function(*args, **kwargs)


def _warm_up_allocator() -> None:
    """glibc keeps freed memory only once it has seen a large block freed, as in any build.

    Until then each call faults its pages in again, which would slow eager alone.
    """
    torch.empty(_LARGEST_KEPT_BYTES, dtype=torch.uint8)


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next contender."""
    pause = 0.005
    for _ in range(60):
        busy = time.process_time()
        time.sleep(pause)
        if time.process_time() - busy < pause / 5:
            return
