"""The runners of models that write text: causal language models, and encoder-decoders."""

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
from accel.language import answer, cross_answer
from accel.language.recorder import Traits
from accel.language.request import BaseRequest, Request, uses_cache
from accel.language.steps import Step
from accel.language.trial import trial
from accel.machine import source_digest
from accel.support.lru import LruCache


@dataclasses.dataclass(frozen=True)
class _PassedTrial:
    """The trial that the latest steps passed. It serves a text's later tokens."""

    subject: tuple[str, tuple[str, ...]]  # The snapshot's key, and the request's form.
    captures: list[Capture]
    traits: Traits


class _StepRunner(Runner):
    _way: Any  # The module with `first_steps` and `answer` for its kind of request.

    def __init__(self, module: nn.Module, config: Configuration) -> None:
        super().__init__(module, config)
        self._findings: LruCache[Traits | str] = LruCache(32)
        self._passed: _PassedTrial | None = None

    def _in_steps(self, snapshot: Snapshot, request: BaseRequest, rehearsing: bool) -> Any:
        known = self._passed if request.past else None
        if known is None or known.subject != (snapshot.key, request.form):
            known = self._try_steps(snapshot, request)
        passed = known

        def vet(context: CallContext) -> None:
            nonlocal passed
            if context.capture not in passed.captures:
                traits, passed = passed.traits, self._try_steps(snapshot, request)
                if passed.traits != traits:
                    raise UnsupportedError("its attention has changed in the middle of a text")
                passed.captures.append(context.capture)

        def run(entry: Entry, inputs: dict[str, Any]) -> Step:
            return self._run(snapshot, entry, (), inputs, rehearsing, vet)

        return self._way.answer(self._module, request, passed.traits, run)

    def _try_steps(self, snapshot: Snapshot, request: BaseRequest) -> _PassedTrial:
        """Capture first: that refuses side effects, which the trial's made-up text would cause."""
        self._passed, steps = None, self._way.first_steps(self._module, request)
        contexts = [self._captured(snapshot, *step) for step in steps]
        key = request.form, *(repr((context.subject, context.fingerprint)) for context in contexts)
        findings = self._findings.fetch(key, self._stored_findings, key, request.form)
        if isinstance(findings, str):
            raise UnsupportedError(findings)
        captures = [context.capture for context in contexts]
        self._passed = _PassedTrial((snapshot.key, request.form), captures, findings)
        return self._passed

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

    def _stored_findings(self, key: object, form: tuple[str, ...]) -> Traits | str:
        def find() -> dict[str, Any] | str:
            findings = trial(self._module, form)
            return findings if isinstance(findings, str) else dataclasses.asdict(findings)

        store, token = self.config.store, inside_accel.set(True)
        try:
            stored = store.remember("checks", [source_digest(), key], find, self.config.name)
            return stored if isinstance(stored, str) else Traits(**stored)
        except OSError as error:
            raise UnsupportedError(store.cannot_write(error)) from error
        finally:
            inside_accel.reset(token)


class LanguageRunner(_StepRunner):
    _way = answer

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        try:
            return self._in_steps(snapshot, Request(self._module, args, kwargs), rehearsing)
        except UnsupportedError:
            if uses_cache(self._module.config, kwargs.get("use_cache")):
                raise
        return super()._answer(snapshot, args, kwargs, rehearsing)  # As any other module.


class EncoderDecoderRunner(_StepRunner):
    _way = cross_answer

    def _answer(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], rehearsing: bool
    ) -> Any:
        if not cross_answer.is_step(kwargs):
            return super()._answer(snapshot, args, kwargs, rehearsing)  # As any other module.
        request = cross_answer.CrossRequest(self._module, args, kwargs)
        return self._in_steps(snapshot, request, rehearsing)
