"""Answers a call of any size with steps of fixed sizes, so that no length needs its own build."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel import kv_cache
from accel.capture.call import Entry
from accel.errors import UnsupportedError
from accel.language import caches, steps
from accel.language.recorder import Traits
from accel.language.request import Request
from accel.language.sequences import Sequences, chunk_size, step_width
from accel.language.steps import Run


class _Phase(NamedTuple):
    """The tokens from `start` to `stop` of each row, `width` at a time."""

    entry: Entry
    start: int
    stop: int
    width: int


def first_steps(model: Any, request: Request) -> list[tuple[Entry, dict[str, Any]]]:
    """One step of each kind that `answer` would run."""
    rows = np.unique(request.leaders())
    phases = _phases(request, chunk_size(_embeddings(model).device))
    return [(x.entry, next(_inputs(request, rows, x))) for x in phases if x.start < x.stop]


def answer(model: Any, request: Request, traits: Traits, run: Run, chunk: int | None = None) -> Any:
    """What `forward` would return. The cache is changed last, once nothing can fail."""
    request.require_to_suit(traits)
    like, leaders = _embeddings(model), request.leaders()
    # Only prompts share their work. This is asked for every token, and `unique` is slow.
    rows, order = (leaders, leaders) if request.past else np.unique(leaders, return_inverse=True)
    sequences = _sequences(request, order, like).extended(request.count, leaders)
    sequences.show(request.seen)

    phases = _phases(request, chunk or chunk_size(like.device))
    first = phases[1].start
    token = kv_cache.current.set(sequences.pool)
    try:
        early, results = (_run_phase(request, sequences, rows, each, run) for each in phases)
    finally:
        kv_cache.current.reset(token)

    def joined(parts: Sequence[Tensor], count: int = request.count - first) -> Tensor:
        flat = (torch.cat(list(parts), 1) if parts[1:] else parts[0])[0]
        whole = flat[: len(rows) * count].view(len(rows), count, *flat.shape[1:])
        return whole if len(rows) == request.rows else whole[order.tolist()]

    outputs = [result.output for result in results]
    fields: dict[str, Any] = {"logits": joined([output.logits for output in outputs])}
    if request.hidden_states:
        layers = zip(
            zip(*(step.output for step in early), strict=True) if first else itertools.repeat(()),
            zip(*(output.hidden_states for output in outputs), strict=True),
            strict=False,
        )
        fields["hidden_states"] = tuple(
            torch.cat([joined(before, first), joined(after)], 1) if first else joined(after)
            for before, after in layers
        )
    if (labels := request.tensors.get("labels")) is not None:
        size = model.config.get_text_config().vocab_size
        fields["loss"] = model.loss_function(fields["logits"], labels, vocab_size=size)
    if request.cache is not None:
        dtypes = results[0].key_dtype, results[0].value_dtype
        caches.hold(request.cache, replace(sequences, dtypes=dtypes))
    output = type(outputs[0])(**fields, cache=request.cache)
    return output if request.as_dict else output.to_tuple()


def _embeddings(model: Any) -> Tensor:
    try:
        return model.get_input_embeddings().weight
    except (AttributeError, NotImplementedError):
        raise UnsupportedError("steps need one table of embeddings, which it lacks") from None


def _sequences(request: Request, families: np.ndarray, like: Tensor) -> Sequences:
    held = None if request.cache is None else caches.sequences_of(request.cache, request.rows, like)
    return held or Sequences.empty(families, request.count, like)


def _phases(request: Request, chunk: int) -> tuple[_Phase, _Phase]:
    """The tokens that only fill the cache, and those whose logits are wanted."""
    first = max(request.count - request.keep, 0) if request.keep else 0
    # Even a prompt of one token is prefilled, so that a longer one finds the build.
    early = _Phase(steps.prefill, 0, first or int(request.keep == 1 and not request.past), chunk)
    if first == request.count - 1:
        return early, _Phase(steps.decode, first, request.count, step_width(request.rows, chunk))
    return early, _Phase(steps.score, first, request.count, chunk)


def _run_phase(
    request: Request, sequences: Sequences, rows: np.ndarray, phase: _Phase, run: Run
) -> list[steps.Step]:
    if phase.start == phase.stop:
        return []
    places = sequences.places(rows, request.past + phase.start, request.past + phase.stop)
    results = []
    for number, inputs in enumerate(_inputs(request, rows, phase)):
        sequences.pool.place(places[number * phase.width : (number + 1) * phase.width])
        result = run(phase.entry, inputs)
        if phase.entry is not steps.prefill or request.hidden_states:
            results.append(result)
    return results


def _inputs(request: Request, rows: np.ndarray, phase: _Phase) -> Iterator[dict[str, Any]]:
    """Lay the tokens of the distinct `rows` end to end, and cut them into steps."""
    length, width = phase.stop - phase.start, phase.width
    count = len(rows) * length
    if length == 1 and len(rows) == request.rows and not count % width:  # As in most decoding.
        sources = request.tokens, request.positions
        tokens, positions = (each[None, :, phase.start].contiguous() for each in sources)
    else:
        # The last token fills the last step, since it is one that the model accepts.
        row, column = np.divmod(np.arange(count + -count % width).clip(max=count - 1), length)
        index = torch.from_numpy(rows[row]), torch.from_numpy(phase.start + column)
        tokens, positions = request.tokens[index][None], request.positions[index][None]
    for at in range(0, count, width):
        yield {
            request.source: tokens[:, at : at + width],
            "position_ids": positions[:, at : at + width],
            **request.common,
        }
