"""The arguments of one call of a language model's `forward`, checked and with their defaults."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from accel.errors import UnsupportedError
from accel.guard.versions import require_plain
from accel.language import caches, stock

_TENSORS = ("input_ids", "inputs_embeds", "position_ids", "attention_mask", "labels")
SWITCHES = ("use_cache", "output_hidden_states", "logits_to_keep")
_SETTINGS = ("cache", "return_dict", *SWITCHES)


class Request:
    """Raises `UnsupportedError` for a call that steps cannot answer, or that is at fault."""

    def __init__(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        # A custom `forward` may change the loss, which is computed outside the steps.
        if not stock.is_stock(type(model).forward):
            raise UnsupportedError("its class has a `forward` of its own, not transformers'")
        given, config = _by_name(model, args, kwargs), model.config
        self.tensors: dict[str, Tensor] = {name: given[name] for name in _TENSORS if name in given}
        self.keep = given.get("logits_to_keep", 0)
        self.hidden_states = given.get("output_hidden_states", config.output_hidden_states)
        self.as_dict = given.get("return_dict", config.return_dict)
        self.cache = given.get("cache")
        self._settings = {name: given[name] for name in SWITCHES if name in given}
        self.returns_cache = uses_cache(config, given.get("use_cache"))
        if self.cache is None and self.returns_cache:
            self.cache = DynamicCache(config=config)
        if self.cache is not None:
            caches.require_poolable(self.cache)
            if not self.returns_cache:
                raise UnsupportedError("it is given a cache, but not told to use it")
        self.past = self.cache.get_seq_length() if self.cache is not None else 0
        self.source = "input_ids" if "input_ids" in given else "inputs_embeds"
        self._require_fitting_tensors()
        self.tokens = self.tensors[self.source]
        self.rows, self.count = self.tokens.shape[:2]
        self.positions, self.seen = self._positions(), self._seen()
        self._require_plain_attention(config)
        if self.cache is not None:
            caches.require_within_windows(self.cache, self.past + self.count)

    @property
    def form(self) -> tuple[str, ...]:
        """The given arguments that decide which code runs. "no " marks a switch that is off."""
        switches = (name if value else f"no {name}" for name, value in self._settings.items())
        return (*self.tensors, *switches)

    def leaders(self) -> np.ndarray:
        """For each row, the first of a run of equal ones, as beams are before they part."""
        leaders = np.arange(self.rows)
        for row in range(1, self.rows) if not self.past else ():
            pairs = self.tokens[row - 1 : row + 1], self.positions[row - 1 : row + 1]
            has_same_tokens = all(torch.equal(*pair) for pair in pairs)
            if has_same_tokens and (self.seen[row - 1] == self.seen[row]).all():
                leaders[row] = leaders[row - 1]
        return leaders

    def _require_fitting_tensors(self) -> None:
        for name, tensor in self.tensors.items():
            require_plain(tensor, name)
            if tensor.ndim != (3 if name == "inputs_embeds" else 2) or not tensor.numel():
                raise UnsupportedError(f"its {name} has the shape {list(tensor.shape)}")
        if len(self.tensors.keys() & {"input_ids", "inputs_embeds"}) != 1:
            raise UnsupportedError("it needs either input_ids or inputs_embeds")
        if type(self.keep) is not int or self.keep < 0 or type(self.hidden_states) is not bool:
            raise UnsupportedError("it is asked for a selection of logits or hidden states")

    def _positions(self) -> Tensor:
        positions = self.tensors.get("position_ids")
        may_be_packed = self.cache is None and "attention_mask" not in self.tensors
        if positions is None:
            positions = torch.arange(self.past, self.past + self.count, device=self.tokens.device)
        elif positions.shape not in ((1, self.count), (self.rows, self.count)):
            raise UnsupportedError("its position_ids do not fit its tokens")
        elif may_be_packed and (positions.diff() != 1).any():
            raise UnsupportedError("its rows hold several packed sequences")
        return positions.expand(self.rows, self.count)

    def _seen(self) -> np.ndarray:
        """Which positions, past and new, each row attends to."""
        shape, mask = (self.rows, self.past + self.count), self.tensors.get("attention_mask")
        if mask is not None and mask.shape != shape:
            raise UnsupportedError("its attention_mask does not fit its tokens and its cache")
        return np.ones(shape, bool) if mask is None else mask.bool().cpu().numpy()

    def _require_plain_attention(self, config: Any) -> None:
        if config.output_attentions:
            raise UnsupportedError("it is asked for attention maps")
        if (name := config._attn_implementation) == "eager":
            # It spreads the attention of a token that sees nothing, where the others give zeros.
            if not self.seen[:, : self.past + 1].any(axis=1).all():
                raise UnsupportedError('it has attn_implementation="eager" and left padding')
        elif not stock.is_stock(ALL_ATTENTION_FUNCTIONS.get(name)):
            raise UnsupportedError(f"it has an attention function of its own, {name!r}")


def uses_cache(config: Any, asked: bool | None) -> bool:
    if asked is None:
        asked = getattr(config, "use_cache", None)
    if asked is None:  # As in a model that also reads pictures.
        return getattr(config.get_text_config(decoder=True), "use_cache", False)
    return asked


def _by_name(model: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(_positional(type(model).forward), args, strict=False))
    named = {"cache" if name == "past_key_values" else name: kwargs[name] for name in kwargs}
    if len(given | named) != len(args) + len(kwargs):
        raise UnsupportedError("it is given an argument twice, or too many")
    given = {name: value for name, value in (given | named).items() if value is not None}
    if given.get("output_attentions") is False:
        del given["output_attentions"]
    if unknown := given.keys() - {*_TENSORS, *_SETTINGS}:
        raise UnsupportedError(f"it is given {min(unknown)}")
    return given


@functools.cache
def _positional(forward: Any) -> list[str]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
