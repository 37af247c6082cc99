"""Building ahead of use, by running the model on an example with no effect on the program."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

from accel.components import find_components, is_pipeline
from accel.errors import AccelError, summarise


class Rehearsal:
    """Each component runs once for each shape of call, so that fifty steps cost as much as one."""

    def __init__(self, bare: bool) -> None:
        self.bare = bare  # Nothing reads a bare module's result, so it need not run eagerly.
        self._results: dict[tuple[object, str], Any] = {}

    def once(self, component: object, arguments: Any, run: Callable[[], Any]) -> Any:
        key = component, repr(tree_map(_outline, arguments))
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


def rehearse(model: Any, example: Mapping[str, Any]) -> None:
    bare = None if is_pipeline(model) else find_components(model).get("model")
    arguments = tree_map(_detached, dict(example))
    if is_pipeline(model):
        model = _understudy(model)
        if "prompt" in inspect.signature(model.__call__).parameters:
            arguments.setdefault("prompt", None if "prompt_embeds" in arguments else "")
    token = current.set(Rehearsal(bare is not None))
    try:
        with torch.no_grad(), _same_random_streams():
            (model if bare is None else bare.forward)(**arguments)
    except AccelError:
        raise
    except Exception as error:
        raise AccelError(
            f"{type(model).__name__} fails on the example ({summarise(error)}). Pass as `example` "
            "the keyword arguments of a call that works."
        ) from error
    finally:
        current.reset(token)


def _outline(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, bool | str | None) else type(value)


def _detached(value: object) -> object:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _understudy(pipe: Any) -> Any:
    """The same components, in a pipeline whose scheduler and notes are its own."""
    understudy = copy.copy(pipe)
    for name, value in vars(pipe).items():
        if name.endswith("scheduler"):
            vars(understudy)[name] = copy.deepcopy(value)
    understudy.set_progress_bar_config(disable=True)
    return understudy


@contextlib.contextmanager
def _same_random_streams() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
