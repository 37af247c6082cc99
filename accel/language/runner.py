"""The runner of a causal language model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from accel.capture.call import Entry
from accel.capture.captures import Capture
from accel.choices import Choices
from accel.errors import UnsupportedError
from accel.guard.side_effects import SideEffectError
from accel.guard.snapshot import Snapshot
from accel.jobs import Job, open_job, within_job
from accel.language.answer import answer, first_steps
from accel.language.caches import require_within
from accel.language.request import Request, uses_cache
from accel.language.steps import Step
from accel.language.trial import Findings, trial
from accel.machine import source_digest
from accel.recent import Recent
from accel.runner import Runner


@dataclasses.dataclass(frozen=True)
class _Pass:
    """The trial that the latest steps passed. It serves a text's later tokens."""

    subject: tuple[str, tuple[str, ...]]  # The snapshot's key, and the request's form.
    captures: list[Capture]
    window: int | None


class LanguageRunner(Runner):
    def __init__(self, module: nn.Module, choices: Choices) -> None:
        super().__init__(module, choices)
        self._findings: Recent[Findings] = Recent(32)
        self._pass: _Pass | None = None

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        def vet(job: Job) -> None:
            if not (self._pass and job.capture in self._pass.captures):
                self._require_steps_fit(snapshot, request, None)

        def run(entry: Entry, inputs: dict[str, Any]) -> Step:
            return self._run(snapshot, entry, (), inputs, rehearsing, vet)

        model: Any = self._module
        try:
            request = Request(model, args, kwargs)
            self._require_steps_fit(snapshot, request, self._pass if request.past else None)
            return answer(model, request, run)
        except UnsupportedError:
            if uses_cache(model.config, kwargs.get("use_cache")):
                raise
        return super()._answer(snapshot, args, kwargs, rehearsing)  # As any other module.

    def _require_steps_fit(self, snapshot: Snapshot, request: Request, known: _Pass | None) -> None:
        if known is None or known.subject != (snapshot.key, request.form):
            self._pass = None
            self._pass = known = self._try_steps(snapshot, request)
        if known.window:
            require_within(known.window, request.past + request.count)

    def _try_steps(self, snapshot: Snapshot, request: Request) -> _Pass:
        """Capturing comes first, since it refuses side effects before a made-up text has them."""
        jobs = [self._captured(snapshot, *step) for step in first_steps(self._module, request)]
        subject = snapshot.key, request.form
        key = request.form, *(repr((job.subject, job.fingerprint)) for job in jobs)
        findings = self._findings.fetch(key, self._stored_findings, key, request.form)
        if findings.refusal:
            raise UnsupportedError(findings.refusal)
        return _Pass(subject, [job.capture for job in jobs], findings.window)

    def _captured(self, snapshot: Snapshot, entry: Entry, inputs: dict[str, Any]) -> Job:
        name, store = self.choices.name, self.choices.store
        with open_job(name, store, self._guard, snapshot, (), inputs, entry) as job:
            try:
                self._builds.captures.find(job)
            except SideEffectError:
                raise
            except UnsupportedError as error:
                raise UnsupportedError(f"it cannot be run in steps: {error}") from error
        return job

    def _stored_findings(self, key: object, form: tuple[str, ...]) -> Findings:
        def find() -> dict[str, Any]:
            return dataclasses.asdict(trial(self._module, form))

        store, token = self.choices.store, within_job.set(True)
        try:
            stored = store.remember("checks", [source_digest(), key], find, self.choices.name)
            return Findings(**stored)
        except OSError as error:
            raise UnsupportedError(store.cannot_write(error)) from error
        finally:
            within_job.reset(token)
