"""`benchmark`: backends and settings side by side on the user's own model."""

from __future__ import annotations

import math
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import torch

from accel import machine
from accel.errors import AccelError
from accel.model.components import find_components, main_device, select_components
from accel.protocol import Precision
from accel.store import Store
from accel.tools.benchmarking import contenders, rows, schedule, transfer
from accel.tools.benchmarking.cases import find_cases
from accel.tools.benchmarking.results import Benchmark
from accel.tools.benchmarking.schema import Machine, Method
from accel.tools.validation import require_count


def benchmark(
    model: Any,
    backends: str | Iterable[str | Mapping[str, Any]] | None = None,
    *,
    example: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    sweep: Mapping[Any, Iterable[Any]] | None = None,
    labels: Sequence[str] | None = None,
    vary: transfer.Vary | None = None,
    reload: Callable[[], Any] | None = None,
    ablation: bool = False,
    repeats: int = 5,
    warmup: int = 1,
    flush_cache: bool = False,
    timeout: float = 3600,
    seed: int = 0,
    target: str | Mapping[str, Any] | None = None,
    precision: Precision = "auto",
    components: str | Iterable[str] | None = None,
    options: Mapping[str, Any] | None = None,
    strict: bool = False,
    work_dir: str | os.PathLike[str] | None = None,
) -> Benchmark:
    """Time backends beside eager, and return results that print as a table.

    Each gets a copy of the model in a process of its own, so `model` stays as it is. The arguments
    that `compile` has mean the same here, and apply to every backend.

    Args:
        backends: names, or dicts of `compile`'s arguments. A dict may also have a "name" for the
            row, a "dtype" for its copy of the model, and "prepare", a function that changes that
            copy in place. None is every backend that is installed.
        sweep: values to try for the example's keywords, in every combination.
        labels: a name for each example.
        vary: takes the example and the call's number, and returns the keywords that change.
        reload: loads the same model again. Each process calls it, so the model is not pickled.
        ablation: turn on 16 bits, SDPA, compiling, fused QKV and quantisation, one after another.
        repeats: how many turns each backend gets. A short call runs many times in a turn.
        warmup: how many calls come before the timed ones.
        flush_cache: empty the processor's or the GPU's caches before each timed call.
        timeout: the seconds after which a build, a warm-up or a turn counts as hung.
        seed: the seed of every call.
    """
    if machine.system().startswith("Windows"):
        raise AccelError("A benchmark's processes need Linux or macOS. On Windows, use WSL.")
    modules = find_components(model)
    wanted = list(select_components(modules, components))
    method = Method(repeats, warmup, flush_cache, seed)
    for name, least in (("repeats", 1), ("warmup", 1), ("seed", 0)):
        require_count(name, getattr(method, name), least)
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise AccelError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    contenders.require_function("vary", vary)
    contenders.require_function("reload", reload)
    cases = find_cases(model, example, sweep, labels)
    device = main_device(modules.values())
    shared = dict(
        target=target,
        precision=precision,
        components=None if components is None else wanted,
        options=options,
        strict=strict,
    )
    compared = contenders.resolve(modules, device, backends, ablation, shared)
    store = Store(work_dir)
    store.require_usable()

    with transfer.save(model, cases, device, store, vary, reload) as saved:
        measurements, notes = schedule.run(saved, compared, cases, method, timeout)
    return Benchmark(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=str(getattr(model, "name_or_path", None) or type(model).__name__),
        machine=Machine(
            processor=machine.processor(),
            threads=torch.get_num_threads(),
            device=str(device),
            gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            system=platform.platform(),
        ),
        versions=machine.versions(),
        method=method,
        cases={case.label: case.description for case in cases},
        contenders={each.name: each.description for each in compared},
        rows=rows.tabulate(measurements),
        notes=notes,
    )
