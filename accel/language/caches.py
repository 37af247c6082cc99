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
    keys, values = _stored("keys"), _stored("values")

    def plain(self) -> Any:
        state: Any = vars(self)
        with _unpooling:
            if "sequences" in state:
                state["keys"], state["values"] = self.sequences.read(self.number)
                self.__class__ = type(self).__bases__[-1]
                del state["sequences"], state["number"]
        return self

    def hold(self, sequences: Sequences) -> None:
        self.sequences = sequences
        if self.is_sliding:
            self.cumulative_length = sequences.length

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
    """Shorter than its window, where it keeps as much as any other layer."""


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


def require_within_windows(cache: Any, length: int) -> None:
    """A sliding layer forgets old keys, even for a model whose attention has no window."""
    for layer in cache.layers:
        if layer.is_sliding:
            require_within(layer.sliding_window, length)


def require_within(window: int, length: int) -> None:
    if length >= window:
        raise UnsupportedError(f"the text fills its sliding window of {window} tokens")


def sequences_of(cache: Any, like: Tensor) -> Sequences | None:
    """What a cache holds, copied into a pool unless it is in one. None if it is empty."""
    held = {vars(layer).get("sequences") for layer in cache.layers}
    if len(held) == 1 and (sequences := held.pop()) and sequences.pool.device == like.device:
        return sequences
    lengths = {layer.get_seq_length() for layer in cache.layers}
    if lengths <= {0}:
        return None
    layers = [(layer.keys, layer.values) for layer in cache.layers]
    if len(lengths) > 1 or {keys.shape[2] for keys, _ in layers} != lengths:
        raise UnsupportedError("the layers of its cache have different lengths")
    for tensor in (tensor for layer in layers for tensor in layer):
        require_plain(tensor, "its cache")
        if tensor.device != like.device or (tensor.requires_grad and torch.is_grad_enabled()):
            raise UnsupportedError("its cache is on another device, or needs gradients")
    return Sequences.holding(layers, like)


def hold(cache: Any, sequences: Sequences) -> None:
    """Make a cache stand for `sequences`."""
    count = len(sequences.pool.layers)
    cache.layers += [DynamicLayer() for _ in range(len(cache.layers), count)]
    for number, layer in enumerate(cache.layers[:count]):
        if not isinstance(layer, PooledLayer):
            device = sequences.pool.device
            vars(layer).update(keys=None, values=None, is_initialized=True, device=device)
            layer.__class__ = _POOLED[type(layer)]
        layer.number = number
        layer.hold(sequences)
