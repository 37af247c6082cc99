"""The runner of a causal language model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from accel.capture.call import Entry
from accel.choices import Choices
from accel.errors import UnsupportedError
from accel.guard.snapshot import Snapshot
from accel.jobs import within_job
from accel.language.answer import answer
from accel.language.caches import require_within
from accel.language.request import Request, uses_cache
from accel.language.steps import Step
from accel.language.trial import Findings, trial
from accel.machine import source_digest
from accel.recent import Recent
from accel.runner import Runner


class LanguageRunner(Runner):
    def __init__(self, module: nn.Module, choices: Choices) -> None:
        super().__init__(module, choices)
        self._findings: Recent[Findings] = Recent(32)
        self._checkpoint = ""

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        def run(entry: Entry, inputs: dict[str, Any]) -> Step:
            return self._run(snapshot, entry, (), inputs, rehearsing)

        model: Any = self._module
        try:
            request = Request(model, args, kwargs)
            self._require_steps_fit(snapshot, request)
            return answer(model, request, run)
        except UnsupportedError:
            if uses_cache(model.config, kwargs.get("use_cache")):
                raise
        return super()._answer(snapshot, args, kwargs, rehearsing)  # As any other module.

    def _require_steps_fit(self, snapshot: Snapshot, request: Request) -> None:
        if not (request.past and self._checkpoint):  # Once for each text, and not for each token.
            self._checkpoint = self._guard.state(snapshot).checkpoint
        key = snapshot.key, self._checkpoint, request.form
        findings = self._findings.fetch(key, lambda: self._stored_findings(*key))
        if findings.refusal:
            raise UnsupportedError(findings.refusal)
        if findings.window:
            require_within(findings.window, request.past + request.count)

    def _stored_findings(self, state: str, checkpoint: str, form: tuple[str, ...]) -> Findings:
        def find() -> dict[str, Any]:
            return dataclasses.asdict(trial(self._module, form))

        store, key = self.choices.store, [source_digest(), state, checkpoint, form]
        token = within_job.set(True)
        try:
            return Findings(**store.remember("checks", key, find, self.choices.name))
        except OSError as error:
            raise UnsupportedError(store.cannot_write(error)) from error
        finally:
            within_job.reset(token)
