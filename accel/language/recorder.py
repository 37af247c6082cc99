"""Stands in for a model's cache and its attention, and notes what its layers ask of them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedConfig
from transformers.masking_utils import bidirectional_mask_function

from accel import kv_cache
from accel.capture.twin import shallow_copy, unchanging
from accel.errors import UnsupportedError
from accel.language import rotary

_IMPLEMENTATION = "accel"
# What models hand their attention function that does not change its result.
_PASSED_ALONG = frozenset(
    {"position_ids", "use_cache", "output_attentions", "output_hidden_states", "logits_to_keep"}
    | {"output_router_logits", "is_causal"}
)
_FAKE_LENGTH = 2**20
# The kinds of mask. Any other number is a causal mask with a sliding window of that size.
CAUSAL, ENCODED = 0, -1
OWN_MASK = "its attention has a mask of its own"


@dataclass
class Traits:
    """What a model's attention does, as far as it bears on which calls steps can answer."""

    windows: list[int] = field(default_factory=list)  # By layer. 0 is none.
    limit: int | None = None  # From this length on, it has a window that steps do not apply.
    is_biased: bool = False
    masks_encoder: bool = False  # Whether cross-attention obeys `attention_mask`.

    def add_limit(self, length: int) -> None:
        self.limit = min(self.limit or length, length)


class Recorder(DynamicCache):
    """For one flat row of tokens. It checks that each layer attends to just what it stored."""

    def __init__(self, decoding: bool) -> None:
        super().__init__()
        self.decoding = decoding
        self.stored: list[tuple[Tensor, Tensor]] = []
        self.attended: list[Tensor] = []
        self.traits = Traits()
        self._pending: tuple[Tensor, Tensor] | None = None
        self._masks: dict[int, Tensor | None] = {}

    def run(self, model: nn.Module, inputs: dict[str, Any], cache: Any = None) -> Any:
        copied, inputs = copy_tree(model, self._choose_attention), dict(inputs)
        if rotary.REACH in inputs:
            rotary.fix_frequencies(copied, inputs.pop(rotary.REACH))
        inputs |= dict(cache=self if cache is None else cache, use_cache=True, return_dict=True)
        with unchanging(copied):
            output = type(copied).forward(copied, **inputs)
        if not self.attended or len(self.attended) != len(self.stored):
            raise UnsupportedError("its layers do not use transformers' attention interface")
        kept = (name for name in output if name != "cache" and not name.startswith("encoder_"))
        return type(output)(**{name: output[name] for name in kept})

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Steps must not depend on the length. A false one makes the trial reject any that do."""
        return _FAKE_LENGTH

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        if layer != len(self.stored):
            raise UnsupportedError("its layers do not each store their keys once, in order")
        self.stored.append((key, value))
        self._pending = self.shown(key), self.shown(value)
        return self._pending

    def shown(self, stored: Tensor) -> Tensor:
        """What a layer gets back from the cache."""
        return stored

    def mask(self, kind: int) -> Tensor | None:
        """Layers only pass a mask on, so it need only say which kind it is."""
        if kind not in self._masks:
            self._masks[kind] = self.new_mask(kind)
        return self._masks[kind]

    def new_mask(self, kind: int) -> Tensor | None:
        return None if kind == CAUSAL else torch.ones((1, 1, 1, 1), dtype=torch.bool)

    def kind_of(self, mask: Tensor | None) -> int | None:
        """None for no mask, where the model has not been given that as its causal one."""
        kinds = [kind for kind, known in self._masks.items() if known is mask]
        if mask is not None and not kinds:
            raise UnsupportedError(OWN_MASK)
        return min(kinds, key=abs, default=None)

    def attend(
        self,
        query: Tensor,
        read: tuple[Tensor, Tensor],
        mask: Tensor | None,
        scale: float,
        cap: float,
        bias: Tensor | None,
    ) -> Tensor:
        is_next = len(self.stored) == len(self.attended) + 1
        if not (is_next and are_same(read, self._pending)):
            raise UnsupportedError("its attention reads other keys than those that it stores")
        window = self.kind_of(mask)
        if window is None or window == ENCODED:
            raise UnsupportedError(OWN_MASK)
        self.traits.windows.append(window)
        self.attended.append(self.compute(query, *self.stored[-1], scale, cap, self.biased(bias)))
        return self.attended[-1]

    def biased(self, bias: Tensor | None) -> Tensor | None:
        """As `accel::attend` takes it."""
        if bias is not None:
            raise UnsupportedError("its attention has position_bias")
        return None

    def compute(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, bias: Any
    ) -> Tensor:
        flat = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        window = self.traits.windows[-1]
        return kv_cache.attend(*flat, len(self.attended), scale, self.decoding, window, cap)[None]

    def _choose_attention(self, value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            value = copy.copy(value)
            vars(value).update(_attn_implementation_internal=_IMPLEMENTATION, recorder=self)
        return value


def are_same(read: tuple[Tensor, Tensor], stored: tuple[Tensor, Tensor] | None) -> bool:
    return stored is not None and read[0] is stored[0] and read[1] is stored[1]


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
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    recorder = module.config.recorder
    extras["dropout"] = dropout or None
    if unknown := [name for name in extras.keys() - _PASSED_ALONG if extras[name] is not None]:
        raise UnsupportedError(f"its attention has {min(unknown)}")
    # Flash attention obeys this argument, and the other kinds obey the mask.
    if sliding_window and sliding_window != recorder.kind_of(attention_mask):
        recorder.traits.add_limit(sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    settings = attention_mask, scale, float(softcap or 0), position_bias
    return recorder.attend(query, (key, value), *settings), None


def _mask(
    config: Any,
    mask_function: Any = None,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    local_size: int | None = None,
    **_: Any,
) -> Any:
    if use_vmap:  # transformers sets this for a mask function of the model's own.
        raise UnsupportedError(OWN_MASK)
    if mask_function is bidirectional_mask_function:
        return None if attention_mask is None else config.recorder.mask(ENCODED)
    names = "sliding_window", "attention_chunk_size"
    slides, has_chunks = (local_size == getattr(config, name, None) for name in names)
    if local_size and slides and not has_chunks:
        return config.recorder.mask(local_size)
    if local_size:
        config.recorder.traits.add_limit(local_size)
    return config.recorder.mask(CAUSAL)


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
