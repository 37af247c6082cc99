"""Building ahead of use, by running the model on an example with no effect on the program."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from accel.errors import AccelError
from accel.model import calling
from accel.model.components import is_generation, is_pipeline, sole_component

# One token shows both phases of generation, and the second a step of every beam.
_TWO_TOKENS = {"max_new_tokens": 2, "min_new_tokens": 2, "max_length": None, "streamer": None}


class Rehearsal:
    """Each component runs once for each shape of call, so that fifty steps cost as much as one."""

    def __init__(self, bare: bool) -> None:
        self.bare = bare  # Nothing reads a bare module's result, so its fallback is skipped.
        self._results: dict[tuple[object, str], Any] = {}

    def once(self, component: object, arguments: Any, run: Callable[[], Any]) -> Any:
        key = component, repr(tree_map(_shape_or_type, arguments))
        if key not in self._results:
            self._results[key] = run()
        return tree_map_only(torch.Tensor, torch.clone, self._results[key])


current: contextvars.ContextVar[Rehearsal | None] = contextvars.ContextVar(
    "rehearsal", default=None
)


def as_examples(example: object) -> list[Mapping[str, Any]]:
    examples: list[Any] = list(example) if isinstance(example, list | tuple) else [example]
    if not all(isinstance(each, Mapping) for each in examples):
        raise AccelError(
            'example must be the keyword arguments of one call, such as {"prompt": "a cat"}, or '
            "a list of such."
        )
    return examples


def required_examples(model: object, example: object) -> list[Mapping[str, Any]]:
    """At least one. Only a pipeline has defaults for all its arguments."""
    if example is None and not is_pipeline(model):
        raise AccelError(
            f"accel cannot guess how {type(model).__name__} is called. Pass `example` with the "
            "keyword arguments of one call."
        )
    examples = as_examples({} if example is None else example)
    if not examples:
        raise AccelError("The list of examples is empty. Give it one call's keyword arguments.")
    return examples


def rehearse(model: Any, example: Mapping[str, Any]) -> None:
    bare = None
    if is_generation(model, example):
        example = {**example, **_TWO_TOKENS}
    elif not is_pipeline(model):
        bare = sole_component(model)
    token = current.set(Rehearsal(bare is not None))
    try:
        with calling.blaming_the_example(model):
            calling.run(model if bare is None else bare.forward, example)
    finally:
        current.reset(token)


def _shape_or_type(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, bool | str | None) else type(value)
