"""`profile`: where the time of one call goes, by component, operator and module."""

from __future__ import annotations

import contextlib
import copy
import inspect
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from accel.dispatch.records import Record
from accel.dispatch.runner import Runner, runners_of
from accel.errors import AccelError
from accel.model import calling
from accel.model.components import find_components, is_pipeline, main_device
from accel.support.timing import timed
from accel.tools import validation
from accel.tools.profiling import overhead, peaks
from accel.tools.profiling.marks import Marks
from accel.tools.profiling.origins import weights_read
from accel.tools.profiling.recording import Recording, record
from accel.tools.profiling.result import Profile
from accel.tools.profiling.rows import IDLE, Attribution, Row
from accel.tools.profiling.spans import tree

# Unless told how many runs to make, we stop at whichever of these comes first.
_MOST_RUNS, _SECONDS = 20, 5.0
# DDPM's own 1,000 steps would fill gigabytes with events.
_MOST_DEFAULT_STEPS = 50


def profile(
    model: Any, *, example: Mapping[str, Any] | None = None, runs: int | None = None
) -> Profile:
    """Profile one call of a model as it is, compiled or not. The result prints as tables.

    Args:
        model: a diffusers pipeline, a causal language model or any module.
        example: the keyword arguments of the call, which for a language model is `generate`. A
            pipeline needs none.
        runs: how often to make the call, both with the profiler and without, after one warm-up.
            The fastest of each counts. None is as often as fits in 5 seconds, up to 20 times.

    Raises:
        AccelError: for a bad argument, or if the model fails on the example.
    """
    components = find_components(model)
    if runs is not None:
        validation.require_count("runs", runs)
    if torch.autograd._profiler_enabled():
        raise AccelError("Another profiler is running. Call accel.profile outside it.")
    example, notes = _example_and_notes(model, example)
    device = main_device(components.values())
    runners, marks = runners_of(components), Marks(model, example)
    validation.require_sensible(model, example)
    validation.require_memory(model, [example], compiled=bool(runners))

    with _restoring_buffers(components), calling.blaming_the_example(model), marks.on_compiled():
        records = _records(runners)
        calling.run(model, example)
        divided = (name for name, runner in runners.items() if runner.record.regions)
        in_python = {*_fell_back(runners, records), *divided}
        with marks.within(sorted(in_python)):
            if in_python:
                calling.run(model, example)
            records = _records(runners)
            seconds, recording = _fastest(model, example, marks, device, runs)
    backends = dict.fromkeys(components, "not compiled")
    backends |= {name: runner.record.backend for name, runner in runners.items()}
    for name in _fell_back(runners, records):
        now = runners[name].record
        is_mixed = now.compiled_calls > records[name].compiled_calls
        backends[name] = f"{now.backend}, or fell back" if is_mixed else "fell back"
        notes.append(f"{name} ran eagerly: {now.reason}.")

    root = tree(recording.results.events(), marks.places, marks.whole)
    on_gpu = any(span.launched for span in root.walk())
    compiled = [components[name] for name in runners]
    weights = weights_read(recording.results, compiled) if compiled else {}
    costs = overhead.event_seconds(root, recording.seconds - seconds)
    attribution = Attribution(root, weights, costs, on_gpu)
    rows = attribution.rows()
    if on_gpu:
        idle = max(seconds - sum(row.seconds for row in rows), 0.0)
        rows.append(Row(marks.places[marks.whole].component, "", IDLE, seconds=idle))
    return Profile(
        sorted(rows, key=lambda row: -row.seconds),
        seconds,
        recording.seconds,
        peaks.measure(rows, {name: each.config for name, each in runners.items()}, device),
        attribution.calls,
        backends,
        notes,
        root,
        attribution.modules,
    )


def _example_and_notes(model: Any, example: object) -> tuple[Mapping[str, Any], list[str]]:
    """The call to make, and what the user should know about it."""
    if example is None and is_pipeline(model):
        example = {}
    if not isinstance(example, Mapping):
        raise AccelError(
            f"accel needs one call of {type(model).__name__} to profile. Pass its keyword "
            'arguments as `example`, such as {"input_ids": ids}.'
        )
    if is_pipeline(model) and "num_inference_steps" not in example:
        steps = inspect.signature(model.__call__).parameters.get("num_inference_steps")
        if steps and isinstance(steps.default, int) and steps.default > _MOST_DEFAULT_STEPS:
            note = f"It has {_MOST_DEFAULT_STEPS} steps, not the pipeline's {steps.default}."
            return {**example, "num_inference_steps": _MOST_DEFAULT_STEPS}, [note]
    return example, []


@contextlib.contextmanager
def _restoring_buffers(components: Mapping[str, nn.Module]) -> Iterator[None]:
    """In training mode, which is a new module's, each call moves a batch norm's buffers."""
    saved = [
        (buffer, buffer.clone())
        for component in components.values()
        for layer in component.modules()
        if layer.training
        for buffer in layer.buffers(recurse=False)
        if buffer.layout is torch.strided and not (buffer.is_meta or nn.parameter.is_lazy(buffer))
    ]
    try:
        yield
    finally:
        for buffer, before in saved:
            # To the guard, even a write of the same values is a change.
            if buffer.shape == before.shape and not torch.equal(buffer, before):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(before)


def _records(runners: Mapping[str, Runner]) -> dict[str, Record]:
    return {name: copy.copy(runner.record) for name, runner in runners.items()}


def _fell_back(runners: Mapping[str, Runner], since: Mapping[str, Record]) -> list[str]:
    return [name for name in runners if runners[name].record.eager_calls > since[name].eager_calls]


def _fastest(
    model: Any, example: Mapping[str, Any], marks: Marks, device: torch.device, runs: int | None
) -> tuple[float, Recording]:
    """The two kinds of run take turns, so that other load slows both alike."""
    times, best, end = [], None, time.perf_counter() + _SECONDS
    for _ in range(runs or _MOST_RUNS):
        with calling.prepared(model, example) as call:
            times.append(timed(call, device)[1])
        with calling.prepared(model, example) as call:
            latest = record(call, marks, device)
        best = best if best and best.seconds <= latest.seconds else latest
        del latest  # Its events may take hundreds of megabytes.
        if runs is None and time.perf_counter() > end:
            break
    assert best
    return min(times), best
