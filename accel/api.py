"""`compile`, `restore` and `report`."""

from __future__ import annotations

import copy
import gc
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from accel.dispatch import regions
from accel.dispatch.configuration import choose
from accel.dispatch.records import Report
from accel.dispatch.rehearsal import as_examples, rehearse
from accel.dispatch.runner import Runner, runners_of
from accel.errors import AccelError
from accel.model import swap
from accel.model.components import (
    device_of,
    find_components,
    is_language_model,
    is_pipeline,
    select_components,
    separate_encoder,
)
from accel.protocol import Precision
from accel.store import Store

Model = TypeVar("Model")
_LARGE_MODEL_WEIGHTS = 30_000_000
_compiled: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def compile(
    model: Model,
    backend: str = "auto",
    target: str | Mapping[str, Any] | None = None,
    *,
    precision: Precision = "auto",
    components: str | Iterable[str] | None = None,
    example: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    strict: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Model:
    """Make a diffusers or transformers pipeline, or any module, fast, in place, and return it.

    Args:
        backend: a name from `accel.backends()`, or "auto" for the fastest that is installed.
        target: the hardware to build for, such as "llvm -mcpu=cascadelake". None is this machine.
        precision: "auto" uses 16 bits where that is faster, and "fp32" never does. "mixed" adds
            int8 in the layers that tolerate it, within the same error. "int8" is lossy.
        components: the names to compile, such as "unet" or "vae.decoder". None is all of them.
        example: one call's keyword arguments, or a list of such, to build now and not on first use.
        work_dir: where builds are kept. None is `$ACCEL_WORK_DIR`, else the user's cache folder.
        strict: raise instead of running a component eagerly.
        options: the backend's own settings.

    Raises:
        AccelError: for any bad argument. The model is then as it was.
    """
    modules = select_components(find_components(model), components)
    examples = [] if example is None else as_examples(example)
    store = Store(work_dir)

    runners, missing = {}, None
    for name, module in modules.items():
        device = device_of(module)
        config = choose(name, backend, device, target, precision, options, store, strict)
        runner, earlier = runner_type(module)(module, config), swap.handler_of(module)
        missing = runner.missing_hardware or missing
        if isinstance(earlier, Runner) and earlier.is_like(runner):
            runner = earlier
        runners[module] = runner
    if missing and not examples:
        if not is_pipeline(model):
            raise AccelError(
                f"Target {target!r} needs {missing}, so the model must be built now. Pass "
                "`example` with the keyword arguments of one call."
            )
        examples = [{}]
    store.require_usable()
    weights = sum(each.numel() for module in runners for each in module.parameters())
    if weights > _LARGE_MODEL_WEIGHTS and any(each not in runners for each in _compiled):
        gc.collect()  # A compiled model refers to itself, so a deleted one waits for this.
    _compiled.update(runners)

    try:
        with swap.intercepting(runners, keep=True):
            for module in runners:
                regions.attach(module)
            for each in examples:
                rehearse(model, each)
    finally:
        for module in filter(lambda module: not swap.handler_of(module), runners):
            regions.release(module)
    return model


def runner_type(module: nn.Module) -> type[Runner]:
    is_causal = is_language_model(module)
    if not is_causal and separate_encoder(module) is None:
        return Runner
    from accel.language import runner  # This imports transformers.

    return runner.LanguageRunner if is_causal else runner.EncoderDecoderRunner


def restore(model: Model) -> Model:
    """Undo `compile`, free the builds in memory, and return the model."""
    for module in find_components(model).values():
        swap.intercept(module, None)
        regions.release(module)
    return model


def report(model: object) -> Report:
    """Map each compiled component's name to a record of what it has done so far."""
    components = find_components(model)
    runners = runners_of(components)
    records = Report({name: copy.deepcopy(each.record) for name, each in runners.items()})
    records.plain = tuple(name for name in components if name not in records)
    return records
