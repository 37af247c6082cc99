"""The arguments of one call of a language model's `forward`, checked and with their defaults."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from accel.errors import UnsupportedError
from accel.guard.versions import require_plain
from accel.language import caches, rotary, stock
from accel.language.recorder import Traits
from accel.language.sequences import leaders_of

_TENSORS = ("input_ids", "inputs_embeds", "position_ids", "attention_mask", "labels")
SWITCHES = ("use_cache", "output_hidden_states", "logits_to_keep")
_SETTINGS = ("cache", "return_dict", "use_cache", "output_hidden_states")


class BaseRequest:
    """Raises `UnsupportedError` for a call that steps cannot answer, or that is at fault."""

    past: int
    seen: np.ndarray  # Which positions, past and new, each row attends to.

    def __init__(
        self, model: Any, args: tuple, kwargs: dict[str, Any], tensors: Sequence[str], *others: str
    ) -> None:
        # A custom `forward` may change the loss, which is computed outside the steps.
        if not stock.is_stock(type(model).forward):
            raise UnsupportedError("its class has a `forward` of its own, not transformers'")
        self.given, self.config = _by_name(model, args, kwargs), model.config
        given, config = self.given, self.config
        if unknown := given.keys() - {*tensors, *others, *_SETTINGS}:
            raise UnsupportedError(f"it is given {min(unknown)}")
        self.cache: Any = given.get("cache")
        if self.cache is not None:
            self.require_poolable()
        self.tensors: dict[str, Tensor] = {name: given[name] for name in tensors if name in given}
        for name, tensor in self.tensors.items():
            require_plain(tensor, name)
            if tensor.ndim != (3 if name == "inputs_embeds" else 2) or not tensor.numel():
                raise UnsupportedError(f"its {name} has the shape {list(tensor.shape)}")
        self.hidden_states = given.get("output_hidden_states", config.output_hidden_states)
        if type(self.hidden_states) is not bool:
            raise UnsupportedError("it is asked for a selection of hidden states")
        self.as_dict = given.get("return_dict", config.return_dict)
        self.returns_cache = uses_cache(config, given.get("use_cache"))
        if self.cache is not None and not self.returns_cache:
            raise UnsupportedError("it is given a cache, but not told to use it")
        if config.output_attentions:
            raise UnsupportedError("it is asked for attention maps")
        self.is_eager = (name := config._attn_implementation) == "eager"
        if not (self.is_eager or stock.is_stock(ALL_ATTENTION_FUNCTIONS.get(name))):
            raise UnsupportedError(f"it has an attention function of its own, {name!r}")

    @property
    def form(self) -> tuple[str, ...]:
        """The given arguments that decide which code runs. "no " marks a switch that is off."""
        given = self.given
        switches = (name if given[name] else f"no {name}" for name in SWITCHES if name in given)
        return (*self.tensors, *switches)

    def require_poolable(self) -> None:
        caches.require_poolable(self.cache)

    def seen_by(self, name: str, *shape: int) -> np.ndarray:
        """The mask of that name, or its default."""
        if (mask := self.tensors.get(name)) is not None and mask.shape != shape:
            raise UnsupportedError(f"its {name} does not fit its tokens and its cache")
        return np.ones(shape, bool) if mask is None else mask.bool().cpu().numpy()

    def has_blind_token(self, traits: Traits) -> bool:
        """Whether a new token sees nothing, not even itself."""
        if self.seen[:, self.past :].all():
            return False
        counts = self.seen.cumsum(axis=1)
        if window := min(filter(None, traits.windows), default=0):
            counts[:, window:] -= counts[:, :-window].copy()
        return not counts[:, self.past :].all()


class Request(BaseRequest):
    """A causal language model's."""

    def __init__(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        super().__init__(model, args, kwargs, _TENSORS, "logits_to_keep")
        self.keep = self.given.get("logits_to_keep", 0)
        if type(self.keep) is not int or self.keep < 0:
            raise UnsupportedError("it is asked for a selection of logits")
        if len(self.tensors.keys() & {"input_ids", "inputs_embeds"}) != 1:
            raise UnsupportedError("it needs either input_ids or inputs_embeds")
        if self.cache is None and self.returns_cache:
            self.cache = DynamicCache(config=self.config)
            self.require_poolable()
        self.past = self.cache.get_seq_length() if self.cache is not None else 0
        self.source = "input_ids" if "input_ids" in self.tensors else "inputs_embeds"
        self.tokens = self.tensors[self.source]
        self.rows, self.count = self.tokens.shape[:2]
        self.positions = self._positions()
        self.seen = self.seen_by("attention_mask", self.rows, self.past + self.count)
        # Inputs that are the same for every step.
        self.common: dict[str, Any] = {"output_hidden_states": self.hidden_states}
        if rotary.is_long(self.config):
            self.common[rotary.REACH] = self.positions.max()

    def require_to_suit(self, traits: Traits) -> None:
        caches.require_within_windows(self.cache, self.past + self.count, traits)
        # It spreads the attention of a token that sees nothing, where the others give zeros.
        if self.is_eager and self.has_blind_token(traits):
            raise UnsupportedError(
                'it has attn_implementation="eager" and padding that sees nothing'
            )

    def leaders(self) -> np.ndarray:
        """For each row, the first of a run of equal ones, as beams are before they part."""
        if self.past:
            return np.arange(self.rows)
        return leaders_of([self.tokens, self.positions, torch.from_numpy(self.seen)])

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
    return given


@functools.cache
def _positional(forward: Any) -> list[str]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
