"""Running a model on an example: the same work every time, and no effect on the program."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from accel.errors import AccelError, is_out_of_memory, summarise
from accel.model.components import is_generation, is_pipeline


def run(model: Any, example: Mapping[str, Any], seed: int = 0) -> Any:
    """Return the result of a pipeline's call, a language model's `generate`, or a `forward`."""
    with prepared(model, example, seed) as call:
        return call()


@contextlib.contextmanager
def prepared(model: Any, example: Mapping[str, Any], seed: int = 0) -> Iterator[Callable[[], Any]]:
    """Yield the call, to be made once. All set-up is done by then, so that it is not timed."""
    arguments = tree_map(detached, dict(example))
    function = model.generate if is_generation(model, example) else model
    if is_pipeline(model):
        function = with_own_scheduler(model)
        if accepts(model, "prompt"):
            arguments.setdefault("prompt", None if "prompt_embeds" in arguments else "")
        if accepts(model, "generator") and arguments.get("generator") is None:
            arguments["generator"] = torch.Generator().manual_seed(seed)
    with torch.no_grad(), same_random_streams():
        _seed(seed)
        yield functools.partial(function, **arguments)


@contextlib.contextmanager
def blaming_the_example(model: object) -> Iterator[None]:
    try:
        yield
    except AccelError:
        raise
    except Exception as error:
        remedy = (
            "Use a smaller size or batch."
            if is_out_of_memory(error)
            else "Give it a call that it accepts: as `example` in Python, or with flags such as "
            "--size on the command line."
        )
        raise AccelError(
            f"{type(model).__name__} fails on the example ({summarise(error)}). {remedy}"
        ) from error


def accepts(pipe: Any, parameter: str) -> bool:
    return parameter in inspect.signature(pipe.__call__).parameters


def detached(value: object) -> object:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if any(cls.__module__ == "transformers.cache_utils" for cls in type(value).__mro__):
        return copy.deepcopy(value)  # A call appends to it.
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def with_own_scheduler(pipe: Any) -> Any:
    """The same components, in a pipeline whose scheduler and notes are its own."""
    twin = copy.copy(pipe)
    for name, value in vars(pipe).items():
        if name.endswith("scheduler"):
            vars(twin)[name] = copy.deepcopy(value)
    twin.set_progress_bar_config(disable=True)
    return twin


@contextlib.contextmanager
def same_random_streams() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(_gpus_in_use()):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # `torch.manual_seed` would also seed a GPU that starts later, which cannot be undone.
    torch.default_generator.manual_seed(seed)
    if _gpus_in_use():
        torch.cuda.manual_seed_all(seed)


def _gpus_in_use() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
