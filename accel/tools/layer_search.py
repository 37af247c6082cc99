"""Tuning's search for the layers that `precision="mixed"` keeps lossy, on the real examples."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accel.dispatch import check, selection
from accel.dispatch.builds import Builds
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext, StoreContext
from accel.dispatch.input_statistics import is_flat, statistics_of
from accel.dispatch.moves import Moves
from accel.errors import AccelError
from accel.model import calling
from accel.protocol import Compiler, InexactError, LossyLayer, Workload
from accel.store import layer_choices
from accel.store.journal import Journal
from accel.tools.observing import Configurations, run_observed

# Of an example's calls of one shape, such as a denoiser's steps, these are measured.
_MEASURED_CALLS = (1, 4, 16, 64)


@dataclass
class _Checkpoint:
    """What the measured calls of one component or region have shown."""

    name: str
    moves: Moves
    layers: dict[str, LossyLayer] = field(default_factory=dict)
    calls: list[selection.Errors] = field(default_factory=list)


@dataclass
class LayerSearch:
    """Tries ever smaller groups while there is time, and keeps a choice for each checkpoint."""

    seconds: float | None
    # For each component's name, its moves and a sentence for the summary.
    _results: dict[str, tuple[dict[str, str], str]] = field(default_factory=dict)
    _checkpoints: dict[Path, _Checkpoint] = field(default_factory=dict)
    _counts: Counter[object] = field(default_factory=Counter)
    _deadline: float = math.inf

    def run(
        self,
        model: Any,
        configs: Configurations,
        examples: Sequence[Mapping[str, Any]],
    ) -> None:
        start = time.monotonic()

        def run_examples() -> None:
            for done, example in enumerate(examples, 1):
                self._counts.clear()
                self._deadline = start + (self.seconds or math.inf) * done / len(examples)
                with calling.blaming_the_example(model):
                    calling.run(model, example)

        run_observed(configs, self._observe, run_examples)
        for path, found in self._checkpoints.items():
            if found.calls:
                self._keep(path, found)

    def workload(self, call: StoreContext, count: int) -> Workload:
        return Workload(call.name, call, count, *self._results.get(call.name, ({}, "")))

    def _observe(
        self, config: Configuration, context: CallContext, compiler: Compiler, builds: Builds
    ) -> list[torch.Tensor]:
        store, checkpoint = context.store, context.state.checkpoint
        path = layer_choices.path_of(store.tuning_dir, config.backend_name, checkpoint)
        if path not in self._checkpoints:
            # A journal for this job alone, since earlier moves may be undone.
            journal = Journal(store, ["tuning", checkpoint, time.time_ns()])
            self._checkpoints[path] = _Checkpoint(config.label, Moves(journal, {}))
        found, executable = self._checkpoints[path], builds.find_build(context, compiler)
        self._counts[path, context.fingerprint] += 1
        count = self._counts[path, context.fingerprint]
        is_due = count == 1 or (count in _MEASURED_CALLS and time.monotonic() < self._deadline)
        if not is_due or is_flat(statistics_of(context.call.tensors)):
            # Later calls need this one's result, which must be as good as they will usually get.
            exact = selection.moves_keeping(found.layers, ())
            found.moves.apply(context, executable, exact)
            try:
                return context.run(executable)
            except InexactError as inexact:
                return inexact.outputs
        expected = check.reference(context)
        allowed, error_of = check.limit(check.tolerance(context, "mixed"), bool(config.region))
        found.moves.run(context, executable, {})
        if selection.lossy_layers(executable) and check.is_finite(expected):
            trials = selection.Trials(
                executable,
                lambda trial: error_of(found.moves.run(context, executable, trial)[0], expected),
                selection.limit_for(context, allowed),
            )
            found.layers |= trials.layers
            found.calls.append(trials.errors(lambda _: time.monotonic() < self._deadline))
        return expected

    def _keep(self, path: Path, found: _Checkpoint) -> None:
        moved = found.moves.forms
        layers = {name: x for name, x in found.layers.items() if moved.keys().isdisjoint(x.moves)}
        kept = selection.most_within(layers, found.calls)
        moves = selection.moves_keeping(layers, kept) | moved
        try:
            layer_choices.write(path, found.name, moves)
        except OSError as error:
            raise AccelError(
                f"Tuning cannot write {path}: {error.strerror}. Check that its folder is writable "
                "and has room, and run it again."
            ) from error
        saved, most = (selection.saving_of(found.layers, x) for x in (kept, found.layers))
        self._results[found.name] = (
            moves,
            (
                f"{found.name} keeps {len(kept)} of {len(found.layers)} products lossy, with "
                f"{saved / most:.0%} of their gain, as measured on {len(found.calls)} of its calls."
            ),
        )
