"""Follows a component from one device to another, as under `pipe.to("cpu")` or model offload."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from accel.guard import versions

Convert = Callable[[Tensor], Tensor]
# These keep a weight's values, unless they also cast it. `to_empty` does not.
_COPYING = ("Module.to.", "Module.cuda.", "Module.cpu.")


def following(convert: Convert, on_leaving: Callable[[], None]) -> Convert:
    """Wrap what `nn.Module._apply` is given. A weight that only moves keeps its hash."""
    is_copying = getattr(convert, "__qualname__", "").startswith(_COPYING)
    leave = functools.cache(on_leaving)

    @functools.wraps(convert)
    def follow(old: Tensor) -> Tensor:
        hashed = versions.known_hash(old) if is_copying else None
        new = convert(old)
        is_copy = hashed is not None and versions.adopt_hash(new, old, hashed)
        if is_copy or new.device != old.device:
            leave()
        return new

    return follow
