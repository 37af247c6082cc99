"""Answers a call that gives an encoder-decoder one more token of each sequence."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from accel import kv_cache
from accel.capture.call import Entry, require_no_gradients
from accel.errors import UnsupportedError
from accel.guard.versions import require_plain
from accel.language import caches, cross_steps
from accel.language.recorder import Traits
from accel.language.request import BaseRequest
from accel.language.sequences import Sequences, chunk_size, leaders_of, step_width
from accel.language.steps import Run

_BY_ROW = ("decoder_input_ids", "decoder_position_ids")
_TENSORS = (*_BY_ROW, "decoder_attention_mask", "attention_mask")
_ENCODER_FIELDS = {"last_hidden_state", "hidden_states", "pooler_output"}
# A position bias is made for so many places, and then for four times as many.
_SPAN = 512


def is_step(kwargs: dict[str, Any]) -> bool:
    """Whether a call is like those of `generate`, from the second at the latest."""
    shape = getattr(kwargs.get("decoder_input_ids"), "shape", ())
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    return shape[1:] == (1,) and cache is not None and kwargs.get("encoder_outputs") is not None


class CrossRequest(BaseRequest):
    def __init__(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        # With `encoder_outputs`, nothing reads the encoder's input.
        super().__init__(model, args, kwargs, _TENSORS, "encoder_outputs", model.main_input_name)
        self.encoded = encoded = self.given["encoder_outputs"]
        names = encoded.keys() if isinstance(encoded, ModelOutput) else set()
        if "last_hidden_state" not in names or names - _ENCODER_FIELDS:
            raise UnsupportedError("its encoder_outputs are not a model's output of hidden states")
        self.states: Tensor = encoded["last_hidden_state"]
        require_plain(self.states, "encoder_outputs")
        if torch.is_grad_enabled():
            require_no_gradients([self.states])
        self.rows = len(self.tensors["decoder_input_ids"])
        self.by_row = {name: self.tensors[name] for name in _BY_ROW if name in self.tensors}
        fit = all(each.shape == (self.rows, 1) for each in self.by_row.values())
        if not (
            fit and self.states.ndim == 3 and self.states.numel() and len(self.states) == self.rows
        ):
            raise UnsupportedError("its tokens, positions and encoder_outputs do not fit together")
        self.past = self.own.get_seq_length()
        self.seen = self.seen_by("decoder_attention_mask", self.rows, self.past + 1)
        self.is_projected = self.cross.get_seq_length() > 0

    def require_poolable(self) -> None:
        if type(self.cache) is not EncoderDecoderCache:
            raise UnsupportedError(f"it is given a {type(self.cache).__name__}")
        self.own, self.cross = self.cache.self_attention_cache, self.cache.cross_attention_cache
        caches.require_poolable(self.own)
        caches.require_poolable(self.cross)

    @property
    def form(self) -> tuple[str, ...]:
        return (*super().form, str(self.states.shape[2]))

    def require_to_suit(self, traits: Traits) -> None:
        caches.require_within_windows(self.own, self.past + 1, traits)
        if self.has_blind_token(traits):
            raise UnsupportedError("one of its tokens is padding that sees nothing")
        updated = {bool(self.cache.is_updated.get(n)) for n in range(len(traits.windows))}
        if updated != {self.is_projected} or any(self.cross.is_sliding):
            raise UnsupportedError("its cache holds only some of the encoder's keys")

    def inputs(self, rows: Any, states: Tensor, span: int = _SPAN) -> dict[str, Any]:
        return {name: each[rows] for name, each in self.by_row.items()} | {
            "encoder_outputs": BaseModelOutput(last_hidden_state=states),
            "span": states.new_empty((span, 0)),
            "past": torch.full((), self.past, device=states.device),
        }

    def decoding(self, start: int, width: int, span: int = _SPAN) -> dict[str, Any]:
        # The last row fills the last step, since it is one that the model accepts.
        rows: Any = slice(start, start + width)
        if rows.stop > self.rows:
            rows = [min(row, self.rows - 1) for row in range(start, rows.stop)]
        states = self.states.new_zeros((width, 1, self.states.shape[2]))
        return self.inputs(rows, states, span) | {"output_hidden_states": self.hidden_states}

    def projecting(self, states: Tensor, width: int) -> dict[str, Any]:
        """For up to `width` of the encoder's tokens, of any rows."""
        filled = states[torch.arange(width).clamp(max=len(states) - 1)]
        return self.inputs(slice(1), filled[None]) | {"output_hidden_states": False}


def first_steps(model: Any, request: CrossRequest) -> list[tuple[Entry, dict[str, Any]]]:
    """One step of each kind that `answer` would run."""
    chunk = chunk_size(request.states.device)
    width = step_width(request.rows, chunk)
    found: list[tuple[Entry, dict[str, Any]]] = [(cross_steps.decode, request.decoding(0, width))]
    if not request.is_projected:
        found.append((cross_steps.project, request.projecting(request.states[0], chunk)))
    return found


def answer(
    model: Any, request: CrossRequest, traits: Traits, run: Run, chunk: int | None = None
) -> Any:
    """What `forward` would return. The cache is changed last, once nothing can fail."""
    request.require_to_suit(traits)
    like, rows = request.states, np.arange(request.rows)
    chunk = chunk or chunk_size(like.device)
    cross = caches.sequences_of(request.cross, request.rows, like)
    cross = (cross or _projected(request, run, chunk)).with_room()
    seen = request.seen_by("attention_mask" if traits.masks_encoder else "", *cross.slots.shape)
    if not seen.any(axis=1).all():
        raise UnsupportedError("its attention_mask hides all of a row's input")
    own = caches.sequences_of(request.own, request.rows, like) or Sequences.empty(rows, 1, like)
    own = own.extended(1, rows)
    own.show(request.seen)
    cross.show(seen)

    span, width = _SPAN, step_width(request.rows, chunk)
    while traits.is_biased and span <= request.past:
        span *= 4
    tables = [(each.pool, each.places(rows, each.length - 1, each.length)) for each in (own, cross)]
    tokens, results = (kv_cache.current.set(own.pool), kv_cache.encoded.set(cross.pool)), []
    try:
        for start in range(0, request.rows, width):
            for pool, places in tables:
                pool.place(places[start : start + width])
            results.append(run(cross_steps.decode, request.decoding(start, width, span)))
    finally:
        for token in tokens:
            token.var.reset(token)

    first = results[0]
    fields = dict(first.output)
    if width != request.rows:
        outputs = (dict(result.output) for result in results)
        fields = tree_map(lambda *parts: torch.cat(parts)[: request.rows], *outputs)
    for name in ("last_hidden_state", "hidden_states"):
        fields[f"encoder_{name}"] = request.encoded.get(name)
    output = type(first.output)(**fields, cache=request.cache)
    caches.hold(request.own, replace(own, dtypes=(first.key_dtype, first.value_dtype)))
    caches.hold(request.cross, cross)
    request.cache.is_updated.update(dict.fromkeys(cross.pool.layers, True))
    return output if request.as_dict else output.to_tuple()


def _projected(request: CrossRequest, run: Run, chunk: int) -> Sequences:
    """Lay the encoder's tokens of the distinct rows end to end, and make their keys and values."""
    rows, order = np.unique(leaders_of([request.states]), return_inverse=True)
    flat, length = request.states[rows.tolist()].flatten(0, 1), request.states.shape[1]
    pieces = [run(cross_steps.project, request.projecting(x, chunk)) for x in flat.split(chunk)]

    def joined(*parts: Tensor) -> Tensor:
        whole = torch.cat(parts, 2)[0, :, : len(flat)]
        return whole.unflatten(1, (len(rows), length)).transpose(0, 1)

    layers = tree_map(joined, *(piece.output for piece in pieces))
    return Sequences.holding(layers, length, request.states).picked(order.tolist())
