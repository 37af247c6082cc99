"""`tune`: an offline search for faster kernels, whose records `compile` then picks up."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from accel.dispatch.configuration import choose
from accel.dispatch.contexts import StoreContext
from accel.dispatch.rehearsal import required_examples
from accel.dispatch.runner import Runner
from accel.errors import AccelError
from accel.model import swap
from accel.model.components import (
    device_of,
    find_components,
    is_generation,
    select_components,
)
from accel.protocol import Budget, Precision, Tuner
from accel.store import Store
from accel.tools.exporting import relax
from accel.tools.layer_search import LayerSearch
from accel.tools.observing import Configurations, survey_steps
from accel.tools.survey import survey
from accel.tools.validation import require_count

# Of a time limit, the most that the search for lossy layers takes.
_LAYERS_SHARE = 0.5


def tune(
    model: Any,
    target: str | Mapping[str, Any] | None = None,
    *,
    example: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    trials: int = 20_000,
    trials_per_task: int = 256,
    trials_per_round: int = 64,
    seconds: float | None = None,
    tracker: str | None = None,
    precision: Precision = "auto",
    components: str | Iterable[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> object:
    """Search for faster TVM kernels, and return a summary that prints as a table.

    Run it again to resume. `model` may also be the path of an export in the "relax" format. The
    other arguments that `compile` has mean the same here. With precision="mixed" it first chooses
    the int8 layers, by running the examples, which should then be real inputs.

    Args:
        trials: the most measurements in all.
        trials_per_task: the most for one operator and shape.
        trials_per_round: how many a task gets before the next task is chosen.
        seconds: a time limit for the search.
        tracker: a TVM RPC tracker, to measure on the workers behind it.
    """
    budget = Budget(trials, trials_per_task, trials_per_round, seconds, tracker)
    _validate(budget)
    store, is_export = Store(work_dir), isinstance(model, str | os.PathLike)
    modules = {} if is_export else find_components(model)
    device = next(map(device_of, modules.values()), torch.device("cpu"))
    tuner = choose("", "tvm", device, target, precision, options, store).compiler(device, precision)
    if not isinstance(tuner, Tuner):
        raise AccelError(f"Target {target!r} cannot be tuned. Compile for it without tuning.")

    def configurations(strict: bool) -> Configurations:
        settings = target, precision, options, store, strict
        chosen = select_components(modules, components).items()
        return {module: choose(name, "tvm", device, *settings) for name, module in chosen}

    if is_export and example is not None:
        raise AccelError("An export's shapes are fixed. Leave `example` out, or export again.")
    examples = [] if is_export else required_examples(model, example)
    texts = [each for each in examples if is_generation(model, each)]
    calls: list[tuple[StoreContext, int]] = []
    if is_export:
        calls += relax.read(model, components, store)
    if texts:
        store.require_usable()
        calls += survey_steps(model, configurations(strict=True), texts)
    if others := [each for each in examples if not any(each is text for text in texts)]:
        calls += survey(model, others, components, store)
    try:
        search, start = LayerSearch(seconds and seconds * _LAYERS_SHARE), time.monotonic()
        if precision == "mixed" and examples and not tuner.missing_hardware:
            search.run(model, configurations(strict=False), examples)
            if seconds:
                left = max(seconds - (time.monotonic() - start), seconds * (1 - _LAYERS_SHARE))
                budget = replace(budget, seconds=left)
        return tuner.tune([search.workload(call, count) for call, count in calls], budget)
    finally:
        for module in modules.values():  # A model that is already compiled gets the records too.
            if isinstance(runner := swap.handler_of(module), Runner):
                swap.intercept(module, runner.for_copy(module))


def _validate(budget: Budget) -> None:
    for name in ("trials", "trials_per_task", "trials_per_round"):
        require_count(name, getattr(budget, name))
    seconds = budget.seconds
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise AccelError(
            f"seconds must be a positive number, or None for no limit, not {seconds!r}."
        )
