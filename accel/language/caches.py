"""Lets the user's own `DynamicCache` stand for sequences in a pool.

Its layers get a subclass that reorders and crops without copying. Any other use of a layer's keys
or values copies them out of the pool and makes it an ordinary layer again.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from accel.errors import UnsupportedError
from accel.guard.versions import require_plain
from accel.language.recorder import Traits
from accel.language.sequences import Sequences

_unpooling = threading.Lock()  # Threads may each copy the cache of one shared prompt.


def _stored(name: str) -> property:
    return property(
        lambda layer: getattr(PooledLayer.plain(layer), name),
        lambda layer, value: setattr(PooledLayer.plain(layer), name, value),
    )


class PooledLayer(DynamicLayer):
    sequences: Sequences
    number: int
    forgotten = 0  # Tokens that are in the pool, but that eager's layer would have dropped.
    keys, values = _stored("keys"), _stored("values")

    def plain(self) -> Any:
        state: Any = vars(self)
        with _unpooling:
            if "sequences" in state:
                state["keys"], state["values"] = self.sequences.read(self.number, self.forgotten)
                self.__class__ = type(self).__bases__[-1]
                del state["sequences"], state["number"], state["forgotten"]
        return self

    def hold(self, sequences: Sequences) -> None:
        self.sequences = sequences

    def get_seq_length(self) -> int:
        return self.sequences.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.hold(self.sequences.picked(beam_idx.tolist()))

    def crop(self, tokens_to_remove: int) -> None:
        if 0 <= -tokens_to_remove < self.sequences.length:
            self.hold(self.sequences.cropped(self.sequences.length + int(tokens_to_remove)))
        else:
            self.plain().crop(tokens_to_remove)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are ordinary layers."""
        return PooledLayer.plain(self).__reduce_ex__(protocol)


class PooledSlidingLayer(PooledLayer, DynamicSlidingWindowLayer):
    def hold(self, sequences: Sequences) -> None:
        self.sequences, self.cumulative_length = sequences, sequences.length
        if not self.record_past:
            self._forget()

    def crop(self, tokens_to_remove: int) -> None:
        length = self.sequences.length + int(tokens_to_remove)
        can_go_back = self.record_past or self.sequences.length < self.sliding_window
        if can_go_back and self.forgotten <= max(length - self.sliding_window + 1, 0):
            super().crop(tokens_to_remove)
            if isinstance(self, PooledLayer):
                self._forget()
        else:
            self.plain().crop(tokens_to_remove)

    def _forget(self) -> None:
        self.forgotten = max(self.forgotten, self.sequences.length - self.sliding_window + 1)


_POOLED: dict[type, type] = {
    **dict.fromkeys([DynamicLayer, PooledLayer], PooledLayer),
    **dict.fromkeys([DynamicSlidingWindowLayer, PooledSlidingLayer], PooledSlidingLayer),
}


def require_poolable(cache: Any) -> None:
    if type(cache) is not DynamicCache or cache.offloading:
        kind = (
            "n offloaded cache" if getattr(cache, "offloading", 0) else f" {type(cache).__name__}"
        )
        raise UnsupportedError(f"it is given a{kind}, and only the default cache is compiled")
    if others := set(map(type, cache.layers)) - _POOLED.keys():
        raise UnsupportedError(f"its cache has a {min(each.__name__ for each in others)}")


def require_within_windows(cache: Any, length: int, traits: Traits) -> None:
    """A sliding layer forgets old keys, even for a model whose attention has no window."""
    limits = [traits.limit] if traits.limit else []
    for layer, window in zip(() if cache is None else cache.layers, traits.windows, strict=False):
        if layer.is_sliding and not 1 < window <= layer.sliding_window:
            limits.append(layer.sliding_window)
    if limits and length >= min(limits):
        raise UnsupportedError(
            f"the text fills a sliding window of {min(limits)} tokens that its mask does not have"
        )


def sequences_of(cache: Any, rows: int, like: Tensor) -> Sequences | None:
    """What a cache holds, copied into a pool unless it is in one. None if it is empty."""
    held = _held(cache, like)
    if held and len(held.families) != rows:
        raise UnsupportedError("its cache has another batch size than its tokens")
    return held


def _held(cache: Any, like: Tensor) -> Sequences | None:
    held = {vars(layer).get("sequences") for layer in cache.layers}
    if len(held) == 1 and (sequences := held.pop()) and sequences.pool.device == like.device:
        return sequences
    lengths = {layer.get_seq_length() for layer in cache.layers}
    if lengths <= {0}:
        return None
    layers, length = [(layer.keys, layer.values) for layer in cache.layers], max(lengths)
    if len(lengths) > 1 or not all(_is_complete(layer, length) for layer in cache.layers):
        raise UnsupportedError("the layers of its cache have different lengths")
    for tensor in (tensor for layer in layers for tensor in layer):
        require_plain(tensor, "its cache")
        if tensor.device != like.device or (tensor.requires_grad and torch.is_grad_enabled()):
            raise UnsupportedError("its cache is on another device, or needs gradients")
    return Sequences.holding(layers, length, like)


def _is_complete(layer: Any, length: int) -> bool:
    needed = min(length, layer.sliding_window - 1) if layer.is_sliding else length
    return needed <= layer.keys.shape[2] == layer.values.shape[2] <= length


def hold(cache: Any, sequences: Sequences) -> None:
    """Make a cache stand for `sequences`."""
    count = len(sequences.pool.layers)
    cache.layers += [DynamicLayer() for _ in range(len(cache.layers), count)]
    for number, layer in enumerate(cache.layers[:count]):
        if not isinstance(layer, PooledLayer):
            length = layer.get_seq_length()
            state = dict(
                device=sequences.pool.device, forgotten=length and length - layer.keys.shape[2]
            )
            vars(layer).update(state, keys=None, values=None, is_initialized=True)
            layer.__class__ = _POOLED[type(layer)]
        layer.number = number
        layer.hold(sequences)
