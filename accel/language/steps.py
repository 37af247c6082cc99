"""The three ways into a causal language model that are compiled. Each takes a flat row of tokens.

They run the model's own `forward`, with `accel::attend` for its attention and its cache.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from accel.capture.call import Entry
from accel.language.recorder import Recorder


class Step(NamedTuple):
    output: Any
    key_dtype: torch.dtype
    value_dtype: torch.dtype

    @classmethod
    def of(cls, recorder: Recorder, output: Any) -> Step:
        key, value = recorder.stored[0]
        return cls(output, key.dtype, value.dtype)


Run = Callable[[Entry, dict[str, Any]], Step]


def prefill(model: nn.Module, /, **inputs: Any) -> Step:
    """Fill the cache, and compute no logits. Without hidden states, stop at the last attention."""
    recorder = Recorder(decoding=False)
    output = recorder.run(model, inputs)
    return Step.of(recorder, output.get("hidden_states") or recorder.attended[-1][0])


def decode(model: nn.Module, /, **inputs: Any) -> Step:
    """The model's output for one token of each sequence."""
    recorder = Recorder(decoding=True)
    return Step.of(recorder, recorder.run(model, inputs))


def score(model: nn.Module, /, **inputs: Any) -> Step:
    """The model's output for any tokens."""
    recorder = Recorder(decoding=False)
    return Step.of(recorder, recorder.run(model, inputs))
