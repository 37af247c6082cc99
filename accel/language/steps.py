"""The three ways into a language model that are compiled. Each takes a flat row of tokens.

They run the model's own `forward`, with `accel::attend` for its attention and its cache.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedConfig

from accel import kv_cache
from accel.capture.twin import shallow_copy, unchanging
from accel.errors import UnsupportedError

_IMPLEMENTATION = "accel"
# What models hand their attention function that does not change its result.
_PASSED_ALONG = frozenset(
    {"position_ids", "use_cache", "output_attentions", "output_hidden_states", "logits_to_keep"}
    | {"output_router_logits", "is_causal", "sliding_window"}
)
_FAKE_LENGTH = 2**20


class Step(NamedTuple):
    output: Any
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    window: int | None  # The shortest sliding window of any layer.


def prefill(model: nn.Module, /, **inputs: Any) -> Step:
    """Fill the cache, and compute no logits. Without hidden states, stop at the last attention."""
    recorder = Recorder(decoding=False)
    output = recorder.run(model, inputs)
    return recorder.step(output.get("hidden_states") or recorder.attended[-1][0])


def decode(model: nn.Module, /, **inputs: Any) -> Step:
    """The model's output for one token of each sequence."""
    recorder = Recorder(decoding=True)
    return recorder.step(recorder.run(model, inputs))


def score(model: nn.Module, /, **inputs: Any) -> Step:
    """The model's output for any tokens."""
    recorder = Recorder(decoding=False)
    return recorder.step(recorder.run(model, inputs))


class Recorder(DynamicCache):
    """Stands in for the cache, and checks that each layer attends to just what it stored."""

    def __init__(self, decoding: bool) -> None:
        super().__init__()
        self._decoding = decoding
        self._stored: list[tuple[Tensor, Tensor]] = []
        self.attended: list[Tensor] = []
        self.windows: list[int] = []
        self.mask: Tensor | None = None  # What the layers are given as their causal mask.

    def run(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        copied = copy_tree(model, self._choose_attention)
        with unchanging(copied):
            output = type(copied).forward(
                copied, **inputs, cache=self, use_cache=True, return_dict=True
            )
        if not self.attended or len(self.attended) != len(self._stored):
            raise UnsupportedError("its layers do not use transformers' attention interface")
        return type(output)(**{name: output[name] for name in output if name != "cache"})

    def step(self, output: Any) -> Step:
        key, value = self._stored[0]
        return Step(output, key.dtype, value.dtype, min(self.windows, default=None))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Steps must not depend on the length. A false one makes the trial reject any that do."""
        return _FAKE_LENGTH

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        if layer != len(self._stored):
            raise UnsupportedError("its layers do not each store their keys once, in order")
        self._stored.append((key, value))
        return key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        pending = [(id(k), id(v)) for k, v in self._stored[len(self.attended) :]]
        if pending != [(id(key), id(value))]:
            raise UnsupportedError("its attention reads other keys than those that it stores")
        scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
        self.attended.append(self.compute(query, key, value, scale))
        return self.attended[-1]

    def compute(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        flat = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return kv_cache.attend(*flat, len(self.attended), scale, self._decoding)[None]

    def _choose_attention(self, value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            value = copy.copy(value)
            vars(value).update(_attn_implementation_internal=_IMPLEMENTATION, recorder=self)
        return value


def copy_tree(module: nn.Module, replace: Callable[[Any], Any]) -> nn.Module:
    """The same layers and parameters, with `replace` applied to each attribute and buffer."""
    copied = shallow_copy(module)
    for table in (copied._buffers, vars(copied)):
        table.update({name: replace(value) for name, value in table.items()})
    for name, child in module._modules.items():
        copied._modules[name] = child if child is None else copy_tree(child, replace)
    return copied


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    recorder = module.config.recorder
    if attention_mask is not recorder.mask:
        raise UnsupportedError("its attention has a mask of its own")
    extras["dropout"] = dropout or None
    if unknown := [name for name in extras.keys() - _PASSED_ALONG if extras[name] is not None]:
        raise UnsupportedError(f"its attention has {min(unknown)}")
    if window := extras.get("sliding_window"):
        recorder.windows.append(window)
    return recorder.attend(query, key, value, scaling), None


def _mask(config: Any, use_vmap: bool = False, local_size: int | None = None, **_: Any) -> Any:
    if use_vmap:  # transformers sets this for a mask function of the model's own.
        raise UnsupportedError("its attention has a mask of its own")
    if local_size:
        config.recorder.windows.append(local_size)
    return config.recorder.mask


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
