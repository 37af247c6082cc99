"""Times a call end to end and, in the same run, its components or its tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from accel.model import calling, swap
from accel.model.components import find_components, is_generation, is_language_model
from accel.support.timing import Clock

FIRST_TOKEN, LATER_TOKEN = "first token", "each later token"


@dataclass(frozen=True)
class Sample:
    seconds: float
    parts: dict[str, tuple[int, float]]  # How many calls, and their seconds in all.


class Stopwatch:
    """It stays on the model, since the guard would take each removal for a change."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._clock = model, Clock(device)
        self._timers: dict[str, _CallTimer] = {}
        for name, module in find_components(model).items():
            if name != "model" or is_language_model(model):  # A bare module has no parts.
                self._timers[name] = _CallTimer(self._clock, swap.handler_of(module))
                swap.intercept(module, self._timers[name])

    def run(
        self, example: Mapping[str, Any], seed: int, kept: Mapping[str, Any]
    ) -> tuple[Any, Sample]:
        """The call gets copies of the example's tensors, but those in `kept` as they are."""
        clock, tokens = self._clock, []

        def on_token(ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            tokens.append(clock.mark())
            return ids.new_zeros(len(ids), dtype=torch.bool)

        if is_generation(self._model, example):
            from transformers import StoppingCriteriaList

            criteria = StoppingCriteriaList([*(example.get("stopping_criteria") or []), on_token])
            example = {**example, "stopping_criteria": criteria}
        for timer in self._timers.values():
            timer.marks.clear()
        with calling.prepared(self._model, example, seed) as call:
            clock.wait()
            start = clock.mark()
            result = call(**kept)
            seconds = clock.between(start, clock.mark())

        parts = {
            name: (len(timer.marks), sum(clock.between(*pair) for pair in timer.marks))
            for name, timer in self._timers.items()
            if timer.marks and name != "model"
        }
        if tokens:
            parts[FIRST_TOKEN] = 1, clock.between(start, tokens[0])
        if tokens[1:]:
            parts[LATER_TOKEN] = len(tokens) - 1, clock.between(tokens[0], tokens[-1])
        return result, Sample(seconds, parts)

    def keep_next_logits(self) -> list[torch.Tensor]:
        """Return a list that gets the logits from which a language model's next token is chosen."""
        kept: list[torch.Tensor] = []
        self._timers["model"].once = lambda result: kept.append(result.logits[:, -1].clone())
        return kept


class _CallTimer:
    def __init__(self, clock: Clock, inner: swap.Handler | None) -> None:
        self._clock, self._inner = clock, inner
        self.marks: list[tuple[Any, Any]] = []
        self.once: Callable[[Any], None] | None = None

    def for_copy(self, module: nn.Module) -> swap.Handler | None:
        return self._inner and self._inner.for_copy(module)

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        start = self._clock.mark()
        result = self._inner(original, args, kwargs) if self._inner else original(*args, **kwargs)
        self.marks.append((start, self._clock.mark()))
        if once := self.once:
            self.once = None
            once(result)
        return result
