"""Running a model as if it were compiled, with a function that answers each captured call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from accel.api import runner_type
from accel.dispatch import executor, regions
from accel.dispatch.builds import Builds
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext
from accel.model import calling, swap
from accel.protocol import Compiler

Configurations = Mapping[nn.Module, Configuration]


def run_observed(
    configs: Configurations, observer: executor.Observer, run: Callable[[], object]
) -> None:
    """The modules end up as they were."""
    runners = {module: runner_type(module)(module, config) for module, config in configs.items()}
    token = executor.observer.set(observer)
    try:
        with swap.intercepting(runners, keep=False):
            for module in runners:
                regions.attach(module)
            run()
    finally:
        executor.observer.reset(token)
        for module in filter(lambda module: not swap.handler_of(module), runners):
            regions.release(module)


def survey_steps(
    model: Any, configs: Configurations, examples: Sequence[Mapping[str, Any]]
) -> list[tuple[CallContext, int]]:
    """Each distinct step of a language model's `generate`, and how often it is taken."""
    contexts: dict[str, CallContext] = {}
    counts: Counter[str] = Counter()

    def record(
        config: Configuration, context: CallContext, compiler: Compiler, builds: Builds
    ) -> list[torch.Tensor]:
        if context.fingerprint not in contexts:
            builds.captures.find(context, anew=True)  # Trace now, while the call stands.
            contexts.setdefault(context.fingerprint, context)
        counts[context.fingerprint] += 1
        return context.capture.blank_outputs(context.device)

    def run() -> None:
        for example in examples:
            with calling.blaming_the_example(model):
                calling.run(model, {**example, "streamer": None, "eos_token_id": None})

    run_observed(configs, record, run)
    return [(context, counts[fingerprint]) for fingerprint, context in contexts.items()]
