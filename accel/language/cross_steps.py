"""The two ways into an encoder-decoder's decoder that are compiled.

Such a model takes its positions from the cache's length. So a step has one token in each row, and
gives that length as a tensor, as a static cache does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from accel import kv_cache
from accel.errors import UnsupportedError
from accel.language.recorder import ENCODED, OWN_MASK, Recorder, are_same
from accel.language.steps import Step


def project(model: nn.Module, /, past: Tensor, span: Tensor, **inputs: Any) -> Step:
    """Each layer's keys and values for a piece of the encoder's output."""
    recorder = _Projector(past, len(span))
    recorder.run_decoder(model, inputs)
    return Step.of(recorder, recorder.encoded.stored)


def decode(model: nn.Module, /, past: Tensor, span: Tensor, **inputs: Any) -> Step:
    """The model's output for one token of each sequence.

    Only the shapes of `encoder_outputs` and `span` count. The keys and values that the model makes
    from the first are never read, so the graph has no such work. A bias covers `span` places.
    """
    recorder = CrossRecorder(past, len(span))
    return Step.of(recorder, recorder.run_decoder(model, inputs))


class _Encoded(DynamicCache):
    """Stands in for the cache of cross-attention."""

    def __init__(self) -> None:
        super().__init__()
        self.stored: list[tuple[Tensor, Tensor]] = []
        self.reads = 0

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        if not layer == len(self.stored) == self.reads:
            raise UnsupportedError("its layers do not each attend to the encoder once, in order")
        self.stored.append((key, value))
        return key, value


class CrossRecorder(Recorder):
    def __init__(self, past: Tensor, span: int) -> None:
        super().__init__(decoding=True)
        self.past, self.span, self.encoded = past, span, _Encoded()
        self._masked: set[bool] = set()

    def run_decoder(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        states = inputs["encoder_outputs"].last_hidden_state
        masks = {
            "attention_mask": states.new_ones(states.shape[:2], dtype=torch.bool),
            "decoder_attention_mask": states.new_ones((states.shape[0], 1), dtype=torch.bool),
        }
        output = self.run(model, masks | inputs, EncoderDecoderCache(self, self.encoded))
        if not len(self.stored) == len(self.encoded.stored) == self.encoded.reads:
            raise UnsupportedError("not all of its layers cache their cross-attention")
        return output

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.past

    def shown(self, stored: Tensor) -> Tensor:
        """A position bias is made for as many keys as the cache gives back."""
        return stored.expand(-1, -1, self.span, -1)

    def attend(
        self,
        query: Tensor,
        read: tuple[Tensor, Tensor],
        mask: Tensor | None,
        scale: float,
        cap: float,
        bias: Tensor | None,
    ) -> Tensor:
        if query.shape[2] != 1:
            raise UnsupportedError("its decoder adds tokens of its own")
        encoded = self.encoded
        if len(encoded.stored) == encoded.reads or not are_same(read, encoded.stored[-1]):
            return super().attend(query, read, mask, scale, cap, bias)
        self.traits.masks_encoder = mask is not None
        self._masked.add(mask is not None)
        if len(self._masked) > 1 or (mask is not None and self.kind_of(mask) != ENCODED):
            raise UnsupportedError(OWN_MASK)
        encoded.reads += 1
        return self.compute_cross(query, *read, scale, cap, bias)

    def biased(self, bias: Tensor | None) -> Tensor | None:
        if bias is None:
            return None
        if bias.ndim != 4 or type(bias.shape[0]) is not int or bias.shape[0] != 1:
            raise UnsupportedError("its attention has a position_bias for each sequence")
        self.traits.is_biased = True
        return bias[0, :, 0]

    def compute(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, bias: Any
    ) -> Tensor:
        flat = (tensor.squeeze(2) for tensor in (query, key, value))
        bias = None if bias is None else bias.expand(query.shape[1], self.span)
        settings = len(self.attended), scale, True, self.traits.windows[-1], cap, bias
        return kv_cache.attend(*flat, *settings)[:, None]

    def compute_cross(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float, bias: Any
    ) -> Tensor:
        """The trial shows that `bias` is the same for every key, and so changes nothing."""
        sizes = self.encoded.reads - 1, key.shape[1], value.shape[3]
        return kv_cache.cross_attend(query.squeeze(2), *sizes, scale, cap)[:, None]


class _Projector(CrossRecorder):
    """It has no pool to attend to, and nothing that it returns depends on attention."""

    def compute(self, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
        return value.new_zeros((len(query), 1, query.shape[1], value.shape[3]))

    def compute_cross(self, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
        return self.compute(query, key, value)
