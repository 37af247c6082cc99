"""Finds out whether steps compute what a model's own `forward` does, on texts of any size.

The usual check compares a build with the step that it was traced from. This compares the steps with
the model, which may mix tokens or count positions in some way that they would miss: on symbols for
every size, and then on the numbers of a short made-up text.
"""

from __future__ import annotations

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from accel.capture.call import Entry, forward
from accel.dispatch import check
from accel.errors import UnsupportedError, summarise
from accel.language import steps, symbolic
from accel.language.answer import answer
from accel.language.request import SWITCHES, Request
from accel.model.calling import same_random_streams

# A prompt that spans several steps, and one more token. The second row is padded.
_PROMPT, _CHUNK, _PADDING = 6, 8, 2
_TOLERANCE = 1e-3
_STATE_SIZE = 2**20  # A larger buffer is a weight, and not worth copying.


@dataclass(frozen=True)
class Findings:
    refusal: str | None = None
    window: int | None = None


def trial(model: Any, form: tuple[str, ...]) -> Findings:
    """`form` names the arguments to try it with. Capture the steps first: they must be pure."""
    windows: list[int | None] = []

    def stepwise(copied: Any, **arguments: Any) -> Any:
        def run(entry: Entry, inputs: dict[str, Any]) -> steps.Step:
            step = entry(copied, **inputs)
            windows.append(step.window)
            return step

        return answer(copied, Request(copied, (), arguments), run, _CHUNK)

    try:
        with same_random_streams():
            # First, since it stops before a branch that only the made-up text would take.
            symbolic.require_tokenwise(steps.copy_tree(model, _copy_of_state), form)
            with check.in_fp32(model.get_input_embeddings().weight.device):
                names, results = _prefill_and_decode(
                    stepwise, steps.copy_tree(model, _copy_of_state), form
                )
                expected = _prefill_and_decode(
                    forward, steps.copy_tree(model, _copy_of_state), form
                )
    except UnsupportedError as error:
        return Findings(str(error))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return Findings(f"it cannot be run in steps ({summarise(error)})")
    if names != expected[0] or check.relative_error(results, expected[1]) > _TOLERANCE:
        return Findings("it gives another result when it is run in steps")
    return Findings(window=windows[0])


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
    switches: dict[str, Any] = {
        name: name in form for name in SWITCHES if {name, f"no {name}"} & {*form}
    }
    if "logits_to_keep" in switches:
        switches["logits_to_keep"] = int(switches["logits_to_keep"])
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
    results += (
        [each for layer in cache.layers for each in (layer.keys, layer.values)] if cache else []
    )
    return list(output), results
