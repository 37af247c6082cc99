"""The runner of a causal language model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from accel.capture.call import Entry
from accel.capture.captures import Capture
from accel.dispatch.configuration import Configuration
from accel.dispatch.contexts import CallContext, inside_accel, open_context
from accel.dispatch.runner import Runner
from accel.errors import UnsupportedError
from accel.guard.side_effects import SideEffectError
from accel.guard.snapshot import Snapshot
from accel.language.answer import answer, first_steps
from accel.language.caches import require_within
from accel.language.request import Request, uses_cache
from accel.language.steps import Step
from accel.language.trial import Findings, trial
from accel.machine import source_digest
from accel.support.lru import LruCache


@dataclasses.dataclass(frozen=True)
class _PassedTrial:
    """The trial that the latest steps passed. It serves a text's later tokens."""

    subject: tuple[str, tuple[str, ...]]  # The snapshot's key, and the request's form.
    captures: list[Capture]
    window: int | None


class LanguageRunner(Runner):
    def __init__(self, module: nn.Module, config: Configuration) -> None:
        super().__init__(module, config)
        self._findings: LruCache[Findings] = LruCache(32)
        self._passed: _PassedTrial | None = None

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        def vet(context: CallContext) -> None:
            if not (self._passed and context.capture in self._passed.captures):
                self._require_steps_fit(snapshot, request, None)

        def run(entry: Entry, inputs: dict[str, Any]) -> Step:
            return self._run(snapshot, entry, (), inputs, rehearsing, vet)

        model: Any = self._module
        try:
            request = Request(model, args, kwargs)
            self._require_steps_fit(snapshot, request, self._passed if request.past else None)
            return answer(model, request, run)
        except UnsupportedError:
            if uses_cache(model.config, kwargs.get("use_cache")):
                raise
        return super()._answer(snapshot, args, kwargs, rehearsing)  # As any other module.

    def _require_steps_fit(
        self, snapshot: Snapshot, request: Request, known: _PassedTrial | None
    ) -> None:
        if known is None or known.subject != (snapshot.key, request.form):
            self._passed = None
            self._passed = known = self._try_steps(snapshot, request)
        if known.window:
            require_within(known.window, request.past + request.count)

    def _try_steps(self, snapshot: Snapshot, request: Request) -> _PassedTrial:
        """Capture first: that refuses side effects, which the trial's made-up text would cause."""
        contexts = [self._captured(snapshot, *step) for step in first_steps(self._module, request)]
        subject = snapshot.key, request.form
        key = request.form, *(repr((context.subject, context.fingerprint)) for context in contexts)
        findings = self._findings.fetch(key, self._stored_findings, key, request.form)
        if findings.refusal:
            raise UnsupportedError(findings.refusal)
        return _PassedTrial(subject, [context.capture for context in contexts], findings.window)

    def _captured(self, snapshot: Snapshot, entry: Entry, inputs: dict[str, Any]) -> CallContext:
        name, store = self.config.name, self.config.store
        with open_context(name, store, self._guard, snapshot, (), inputs, entry) as context:
            try:
                self._builds.captures.find(context)
            except SideEffectError:
                raise
            except UnsupportedError as error:
                raise UnsupportedError(f"it cannot be run in steps: {error}") from error
        return context

    def _stored_findings(self, key: object, form: tuple[str, ...]) -> Findings:
        def find() -> dict[str, Any]:
            return dataclasses.asdict(trial(self._module, form))

        store, token = self.config.store, inside_accel.set(True)
        try:
            stored = store.remember("checks", [source_digest(), key], find, self.config.name)
            return Findings(**stored)
        except OSError as error:
            raise UnsupportedError(store.cannot_write(error)) from error
        finally:
            inside_accel.reset(token)
