"""A language model on real text: its speed beside eager and llama.cpp, and its logits' error."""

from __future__ import annotations

import importlib.util
import shutil
import statistics
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

import accel
from accel.machine import has_bf16
from accel.protocol import Precision
from accel.tools.benchmarking.stopwatch import FIRST_TOKEN, LATER_TOKEN, Stopwatch
from benchmarks.measure import benchmark, median, relative_error
from benchmarks.models import trained
from benchmarks.peers import llama_cpp
from benchmarks.peers.bf16 import BF16_LABEL, EmulatedBf16
from benchmarks.plan import Plan
from benchmarks.summary import Figure, or_failure

_SEARCHES = {"2 beams": 2, "greedy": 1}
_PHASES = (FIRST_TOKEN, LATER_TOKEN)
_DECODED = 16
_ERROR = "Error of the logits against eager fp32"
_WIDTHS, _SHORT_PROMPT = (8, 4), 32
_QUANTISED_ERROR = "Error of the logits against eager with the same quantised weights"


def measure(plan: Plan) -> Iterator[Figure]:
    yield from or_failure("language", _speed(plan))
    yield from _error(plan)
    for bits in _WIDTHS:
        yield from or_failure(f"language, {bits} bits", _quantised(plan, bits))


def _speed(plan: Plan) -> Iterator[Figure]:
    """Eager is timed at its fastest precision."""
    load = partial(trained.language_model, plan, torch.bfloat16 if has_bf16() else torch.float32)
    model, prompt = load()
    call = _call(plan, prompt)
    new = call["max_new_tokens"]
    examples = [{**call, "num_beams": beams} for beams in _SEARCHES.values()]
    cases = dict(example=examples, labels=[*_SEARCHES], vary=None)
    results = yield from benchmark(
        plan, "language", "", lambda: (load()[0], call), _backends(plan), **cases
    )
    title = f"Language model, {prompt.shape[1]} + {new} tokens"
    for row in results.rows:
        table = f"{title}, {row.case}"
        for phase in _PHASES:
            yield Figure(table, row.contender, phase, median(row.parts[phase]), "s")
            if speedup := row.parts[phase].speedup:
                yield Figure(table, row.contender, f"{phase}, speed-up", speedup, "x")
        if row.token_agreement is not None:
            yield Figure(table, row.contender, "eager's tokens", row.token_agreement, "share")

    if not shutil.which("llama-bench"):
        yield Figure("llama.cpp", "skipped", "cause", "there is no llama-bench on PATH", "text")
        return
    timings = llama_cpp.measure(model, 16, prompt.shape[1], new, max(plan.repeats, 3), plan.out)
    for phase, timing in zip(_PHASES, timings, strict=True):
        yield Figure(f"{title}, greedy", "llama.cpp", phase, timing.time.median, "s")
        yield Figure("llama.cpp", phase, "fastest settings", timing.settings, "text")
        for row in results.rows:
            if row.case == "greedy":
                ratio = median(timing) / median(row.parts[phase])
                yield Figure("Speed-up over llama.cpp", row.contender, phase, ratio, "x")


def _quantised(plan: Plan, bits: int) -> Iterator[Figure]:
    """Every linear layer is quantised, the output layer too. Eager is too slow to time."""
    if not (importlib.util.find_spec("torchao") and accel.backends()["tvm"].available):
        yield Figure("Notes", f"language, {bits} bits", "cause", "it needs torchao and tvm", "text")
        return
    from torchao import quantization as ao

    (plain, text), (model, _) = (trained.language_model(plan, torch.float32) for _ in range(2))
    narrow = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))  # type: ignore[attr-defined]
    ao.quantize_(model, narrow if bits == 4 else ao.Int8WeightOnlyConfig())
    expected, repeats = _logits(model, text), max(plan.repeats, 3)
    accel.compile(model, "tvm", plan.target, work_dir=plan.store, strict=True)
    for phase, logits in _logits(model, text).items():
        error = relative_error(logits, expected[phase])
        yield Figure(_QUANTISED_ERROR, f"{bits} bits", phase, error, "relative L2")
    stopwatch = Stopwatch(model, model.device)
    # After a short prompt the weights take most of the time. A long one adds attention.
    for length in (_SHORT_PROMPT, text.shape[1]):
        call = _call(plan, text[:, :length])
        new = call["max_new_tokens"]
        table = f"Language model with {bits}-bit weights, {length} + {new} tokens"
        _, *runs = (stopwatch.run(call, 0, {})[1].parts for _ in range(1 + repeats))
        ours = [statistics.median(run[x][1] / run[x][0] for run in runs) for x in _PHASES]
        for phase, seconds in zip(_PHASES, ours, strict=True):
            yield Figure(table, "accel", phase, seconds, "s")
        if shutil.which("llama-bench"):
            timings = llama_cpp.measure(plain, bits, length, new, repeats, plan.out)
            for phase, timing, seconds in zip(_PHASES, timings, ours, strict=True):
                yield Figure(table, "llama.cpp", phase, median(timing), "s")
                yield Figure(table, "accel", f"{phase}, speed-up", median(timing) / seconds, "x")
                yield Figure(table, "llama.cpp", f"{phase}, settings", timing.settings, "text")


def _call(plan: Plan, prompt: torch.Tensor) -> dict[str, Any]:
    call = dict(input_ids=prompt, attention_mask=torch.ones_like(prompt), do_sample=False)
    return call | dict(max_new_tokens=4 if plan.tiny else 90, eos_token_id=None)


def _error(plan: Plan) -> Iterator[Figure]:
    model, text = trained.language_model(plan, torch.float32)
    expected = _logits(model, text)

    def figures(row: str, candidate: Any) -> Iterator[Figure]:
        for column, logits in _logits(candidate, text).items():
            yield Figure(
                _ERROR, row, column, relative_error(logits, expected[column]), "relative L2"
            )

    def compiled(row: str, backend: str, precision: Precision) -> Iterator[Figure]:
        accel.compile(model, backend, precision=precision, work_dir=plan.store, strict=True)
        yield from figures(row, model)
        yield Figure(_ERROR, row, "precision", accel.report(model)["model"].precision, "text")

    rounded, _ = trained.language_model(plan, torch.bfloat16)
    with nullcontext() if has_bf16() else EmulatedBf16():
        of_bf16 = list(figures(BF16_LABEL, rounded))
    yield from of_bf16
    for backend in _backends(plan):
        row = "captured eager" if backend == "eager" else backend
        yield from or_failure(f"{row}, logits", compiled(row, backend, "auto"))
        if backend == plan.backend and "accel-int8" in plan.contenders:
            yield from or_failure("int8, logits", compiled(f"{row}, int8", backend, "int8"))


def _logits(model: Any, text: torch.Tensor) -> dict[str, torch.Tensor]:
    """Every model is fed the text's own tokens: the last few one at a time, as in decoding."""
    output = model(text[:, :-_DECODED], use_cache=True)
    prefill, decode = output.logits, []
    for token in text[:, -_DECODED:].split(1, dim=1):
        output = model(token, cache=output.cache, use_cache=True)
        decode.append(output.logits)
    return {"prefill": prefill.float(), "decode": torch.cat(decode, dim=1).float()}


def _backends(plan: Plan) -> list[str]:
    installed = [name for name, state in accel.backends().items() if state.available]
    return plan.language_backends or [name for name in installed if name != "eager"]
