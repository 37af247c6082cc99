"""Finds out whether steps compute what a model's own `forward` does, on a short made-up text.

The usual check compares a build with the step that it was traced from. This compares the steps with
the model, which may mix tokens or count positions in some way that they would miss.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from accel import check
from accel.capture.call import Entry, forward
from accel.errors import UnsupportedError, summarise
from accel.language import steps
from accel.language.answer import answer
from accel.language.request import Request

# A prompt that spans several steps, and one more token. The second row is padded.
_PROMPT, _CHUNK, _PADDING = 6, 8, 2
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Findings:
    refusal: str | None = None
    window: int | None = None


def trial(model: Any, form: tuple[str, ...]) -> Findings:
    """`form` names the arguments to try it with."""
    windows: list[int | None] = []

    def run(entry: Entry, inputs: dict[str, Any]) -> steps.Step:
        step = entry(model, **inputs)
        windows.append(step.window)
        return step

    def stepwise(model: Any, **arguments: Any) -> Any:
        return answer(model, Request(model, (), arguments), run, _CHUNK)

    device = model.get_input_embeddings().weight.device
    try:
        with check.in_fp32(device):
            (names, results), expected = (
                _converse(way, model, form) for way in (stepwise, forward)
            )
    except UnsupportedError as error:
        return Findings(str(error))
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return Findings(f"it cannot be run in steps ({summarise(error)})")
    error = check.relative_error(results, expected[1]) if names == expected[0] else math.inf
    if error > _TOLERANCE:
        return Findings("it gives another result when it is run in steps")
    return Findings(window=windows[0])


def _converse(call: Any, model: Any, form: tuple[str, ...]) -> tuple[list[str], list[Tensor]]:
    embedding = model.get_input_embeddings()
    positions = torch.arange(_PROMPT + 1, device=embedding.weight.device).repeat(2, 1)
    positions[1] += _PADDING  # So that they matter, and differ from the default.
    ids = (positions * 37 + 11) % min(len(embedding.weight), 1000)
    mask = torch.ones_like(ids)
    mask[1, 1 : 1 + _PADDING] = 0
    columns = dict(input_ids=ids, inputs_embeds=embedding(ids), position_ids=positions, labels=ids)
    spans = (
        [slice(0, _PROMPT), slice(_PROMPT, _PROMPT + 1)] if "use_cache" in form else [slice(None)]
    )
    cache, results = None, []
    for span in spans:
        known = {name: tensor[:, span] for name, tensor in columns.items()}
        known |= dict(attention_mask=mask[:, : span.stop], logits_to_keep=1)
        switches = {name: name in form for name in ("use_cache", "output_hidden_states")}
        given = {name: known[name] for name in form if name in known}
        output = call(model, **given, **switches, cache=cache, return_dict=True)
        cache = output.cache
        results += tree_leaves([output[name] for name in output if name != "cache"])
    results += (
        [each for layer in cache.layers for each in (layer.keys, layer.values)] if cache else []
    )
    return list(output), results
