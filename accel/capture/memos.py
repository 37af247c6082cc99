"""A trace that misses an `lru_cache` fills it for real, as eager's first call would."""

from __future__ import annotations

import types
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from accel.capture.numbers import NeedsValuesError, Symbol
from accel.errors import UnsupportedError
from accel.guard.follow import Follower


class Memos:
    """`originals` has the `id` of each layer that the trace runs itself, in place of a copy."""

    def __init__(self, follower: Follower, originals: Collection[int], may_fill: bool) -> None:
        self._follower, self._originals, self._may_fill = follower, originals, may_fill
        self._misses: dict[Any, int] = {}
        self.has_filled = False
        self.traced_keys: list[Any] = []  # Tensors and layers that no cache may be left with.

    def meet(self) -> None:
        """Start to count the misses of each cache that the follower has newly found."""
        for memos in self._follower.memos.values():
            for memo in memos:
                self._misses.setdefault(memo, memo.cache_info().misses)

    def is_miss(self, code: types.CodeType) -> bool:
        """Whether a cache miss started this code. Traced libraries also call it directly."""
        if not (memos := self._follower.memos.get(id(code))):
            return False
        now = {memo: memo.cache_info().misses for memo in memos}
        is_miss = not now.items() <= self._misses.items()
        self._misses |= now
        return is_miss

    def before_filling(self, frame: types.FrameType) -> None:
        """Raise unless the function that is about to start may run on its arguments as they are."""
        name, arguments = frame.f_code.co_qualname, tree_leaves(list(frame.f_locals.values()))
        if any(type(each) is Symbol for each in arguments):
            raise NeedsValuesError
        self.traced_keys += [
            each
            for each in arguments
            if isinstance(each, Tensor | nn.Module)
            and not (id(each) in self._originals or self._follower.describer.has_seen(each))
        ]
        if self.traced_keys:
            raise UnsupportedError(f"{name} caches its results by a tensor or a layer")
        if not self._may_fill:
            raise UnsupportedError(f"each call misses the cache of {name}")
        self.has_filled = True
