"""`tune`: an offline search for faster kernels, whose records `compile` then picks up."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from accel.dispatch.configuration import choose
from accel.dispatch.contexts import StoreContext
from accel.dispatch.runner import Runner
from accel.errors import AccelError
from accel.model import swap
from accel.model.components import device_of, find_components
from accel.protocol import Budget, Precision, Tuner, Workload
from accel.store import Store
from accel.tools.exporting import relax
from accel.tools.survey import survey
from accel.tools.validation import require_count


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
    other arguments that `compile` has mean the same here.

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
    modules = [] if is_export else list(find_components(model).values())
    device = next(map(device_of, modules), torch.device("cpu"))
    tuner = choose("", "tvm", device, target, precision, options, store).compiler(device, precision)
    if not isinstance(tuner, Tuner):
        raise AccelError(f"Target {target!r} cannot be tuned. Compile for it without tuning.")

    calls: Sequence[tuple[StoreContext, int]]
    if not is_export:
        calls = survey(model, example, components, store)
    elif example is None:
        calls = relax.read(model, components, store)
    else:
        raise AccelError("An export's shapes are fixed. Leave `example` out, or export again.")
    try:
        return tuner.tune([Workload(call.name, call, count) for call, count in calls], budget)
    finally:
        for module in modules:  # A model that is already compiled gets the new records too.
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
