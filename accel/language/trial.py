"""Finds out whether steps compute what a model's own `forward` does, on texts of any size.

The usual check compares a build with the step that it was traced from. This compares the steps with
the model, which may mix tokens or count positions in some way that they would miss: on symbols for
every size, and then on the numbers of a short made-up text.
"""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from accel.capture.call import Entry, forward
from accel.dispatch import check
from accel.errors import UnsupportedError, summarise
from accel.language import cross_answer, symbolic
from accel.language.answer import answer
from accel.language.recorder import Traits, copy_tree
from accel.language.request import SWITCHES, Request
from accel.language.steps import Step
from accel.model.calling import same_random_streams

# A prompt that spans several steps, and one more token. The second row is padded.
_PROMPT, _CHUNK, _PADDING = 6, 8, 2
_TOLERANCE = 1e-3
_STATE_SIZE = 2**20  # A larger buffer is a weight, and not worth copying.


def trial(model: Any, form: tuple[str, ...]) -> Traits | str:
    """Return its traits, or why steps do not suit it. Capture them first: they must be pure.

    `form` names the arguments to try it with.
    """
    is_split = model.config.is_encoder_decoder
    converse = _translate if is_split else _prefill_and_decode

    def stepwise(copied: Any, **arguments: Any) -> Any:
        def run(entry: Entry, inputs: dict[str, Any]) -> Step:
            return entry(copied, **inputs)

        if is_split:
            request = cross_answer.CrossRequest(copied, (), arguments)
            return cross_answer.answer(copied, request, traits, run, _CHUNK)
        return answer(copied, Request(copied, (), arguments), traits, run, _CHUNK)

    try:
        with same_random_streams():
            # First, since it stops before a branch that only the made-up text would take.
            traits = symbolic.require_tokenwise(copy_tree(model, _copy_of_state), form)
            with check.in_fp32(next(model.parameters()).device):
                names, results = converse(stepwise, copy_tree(model, _copy_of_state), form)
                expected = converse(forward, copy_tree(model, _copy_of_state), form)
    except UnsupportedError as error:
        return str(error)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"it cannot be run in steps ({summarise(error)})"
    if names != expected[0] or check.relative_error(results, expected[1]) > _TOLERANCE:
        return "it gives another result when it is run in steps"
    return traits


def _copy_of_state(value: Any) -> Any:
    """Copy mutable state. Given a real mask and cache, which no capture had, a layer may write."""
    if isinstance(value, Tensor):
        return value.clone() if value.numel() <= _STATE_SIZE else value
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


def _prefill_and_decode(
    call: Any, model: Any, form: tuple[str, ...]
) -> tuple[list[str], list[Tensor]]:
    embedding = model.get_input_embeddings()
    positions = torch.arange(_PROMPT + 1, device=embedding.weight.device).repeat(2, 1)
    positions[1] += _PADDING  # So that they matter, and differ from the default.
    ids = (positions * 37 + 11) % min(len(embedding.weight), 1000)
    mask = torch.ones_like(ids)
    mask[1, 1 : 1 + _PADDING] = 0
    columns = dict(input_ids=ids, inputs_embeds=embedding(ids), position_ids=positions, labels=ids)
    switches = _switches(form)
    cache, results = None, []
    for span in (slice(0, _PROMPT), slice(_PROMPT, _PROMPT + 1)):
        known = {name: tensor[:, span] for name, tensor in columns.items()}
        known["attention_mask"] = mask[:, : span.stop]
        given = {name: known[name] for name in form if name in known}
        output = call(model, **given, **switches, cache=cache, return_dict=True)
        cache = output.cache
        results += tree_leaves([output[name] for name in output if name != "cache"])
        if cache is None:
            break
    return list(output), results + (_contents(cache) if cache else [])


def _translate(call: Any, model: Any, form: tuple[str, ...]) -> tuple[list[str], list[Tensor]]:
    """Three rows, so that a step has padding. Each mask has a hole in the second."""
    like, rows, count = next(model.parameters()), 3, 4
    random = torch.Generator().manual_seed(0)
    states = torch.randn(rows, _PROMPT, int(form[-1]), generator=random).to(like.device)
    positions = torch.arange(count).repeat(rows, 1) + torch.arange(rows)[:, None]
    ids = (positions * 37 + 11) % min(model.config.get_text_config(decoder=True).vocab_size, 1000)
    mask = torch.ones(rows, _PROMPT, dtype=torch.long)
    mask[1, 1 : 1 + _PADDING] = 0
    cache, results = EncoderDecoderCache(DynamicCache(), DynamicCache()), []
    for at in range(count):
        known = dict(attention_mask=mask, decoder_attention_mask=mask[:, : at + 1])
        known |= dict(
            decoder_input_ids=ids[:, at, None], decoder_position_ids=positions[:, at, None]
        )
        given = {name: known[name].to(like.device) for name in form if name in known}
        encoded = BaseModelOutput(last_hidden_state=states)
        output = call(
            model,
            **given,
            **_switches(form),
            encoder_outputs=encoded,
            cache=cache,
            return_dict=True,
        )
        results += tree_leaves([output[name] for name in output if name != "cache"])
    results += _contents(cache.self_attention_cache) + _contents(cache.cross_attention_cache)
    return list(output), results


def _switches(form: tuple[str, ...]) -> dict[str, Any]:
    switches: dict[str, Any] = {
        name: name in form for name in SWITCHES if {name, f"no {name}"} & {*form}
    }
    if "logits_to_keep" in switches:
        switches["logits_to_keep"] = int(switches["logits_to_keep"])
    return switches


def _contents(cache: Any) -> list[Tensor]:
    return [each for layer in cache.layers for each in (layer.keys, layer.values)]
