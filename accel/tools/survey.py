"""Finding the calls that an example makes of each component, without computing any of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from accel.dispatch.contexts import CallContext, open_context, require_capturable
from accel.dispatch.lookup import Captures
from accel.dispatch.rehearsal import rehearse, required_examples
from accel.errors import AccelError, UnsupportedError
from accel.guard.current import Guard
from accel.model import swap
from accel.model.components import find_components, is_language_model, select_components
from accel.store import Store


def survey(
    model: Any,
    example: object,
    components: str | Iterable[str] | None,
    store: Store,
    check: Callable[[CallContext], None] = lambda context: None,
) -> list[tuple[CallContext, int]]:
    """Return each distinct call, with the number of times that it is made.

    `check` sees each call of the wanted components before it is traced, and may raise.
    """
    modules = find_components(model)
    wanted = select_components(modules, components)
    examples = required_examples(model, example)
    if is_language_model(model):
        examples = [_without_cache(modules["model"], each) for each in examples]
    store.require_usable()
    recorders = {
        name: _CallRecorder(name, module, store, name in wanted, check)
        for name, module in modules.items()
    }
    with swap.intercepting({modules[name]: recorders[name] for name in modules}, keep=False):
        for each in examples:
            rehearse(model, each)
        _encode_what_was_decoded(modules, recorders)
    return [call for name in wanted for call in recorders[name].calls()]


def _without_cache(model: nn.Module, example: Mapping[str, Any]) -> Mapping[str, Any]:
    of_forward = {"use_cache", "output_hidden_states", "output_attentions"}
    settings = vars(model.generation_config).keys() - of_forward
    if of_generate := sorted(settings.intersection(example)):
        raise AccelError(
            "A language model's prefill and decode cannot be exported, only a pass with "
            f"no cache. Leave {of_generate[0]} out of `example`, or use `accel.compile` alone."
        )
    return {"use_cache": False, **example}


class _CallRecorder:
    """Stands in for a component, and answers with zeros."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        store: Store,
        wanted: bool,
        check: Callable[[CallContext], None],
    ) -> None:
        self._name, self._module, self._store, self._wanted = name, module, store, wanted
        self._check, self._guard, self._captures = check, Guard(module), Captures()
        self._contexts: dict[str, CallContext] = {}
        self._counts: Counter[str] = Counter()
        self.last_result: Any = None

    def for_copy(self, module: nn.Module) -> None:
        return None

    def calls(self) -> list[tuple[CallContext, int]]:
        return [
            (context, self._counts[fingerprint]) for fingerprint, context in self._contexts.items()
        ]

    def __call__(self, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            require_capturable(self._module, original)
            snapshot = self._guard.snapshot()
            with open_context(
                self._name, self._store, self._guard, snapshot, args, kwargs
            ) as context:
                if self._wanted:
                    self._check(context)
                self._captures.find(context)
                if context.fingerprint not in self._contexts and self._wanted:
                    # Trace now, since a later call may change the model.
                    self._captures.find(context, anew=True)
                    self._contexts.setdefault(context.fingerprint, context)
        except UnsupportedError as error:
            if not self._wanted:
                return original(*args, **kwargs)
            raise AccelError(
                f"{self._name} cannot be captured: {error}. Remove the cause, or leave it out of "
                "`components`."
            ) from error
        self._counts[context.fingerprint] += 1
        self.last_result = context.finish(context.capture.blank_outputs(context.device))
        return self.last_result


def _encode_what_was_decoded(modules: dict[str, Any], recorders: dict[str, _CallRecorder]) -> None:
    """Text-to-image never calls the VAE's encoder, but the same checkpoint's img2img does."""
    for name, encoder in modules.items():
        decoder = recorders.get(name.removesuffix("encoder") + "decoder")
        if decoder and torch.is_tensor(decoder.last_result) and recorders[name].last_result is None:
            with torch.no_grad():
                encoder.forward(decoder.last_result)
