"""Long RoPE, whose frequencies depend on the furthest position in the whole call.

A step sees only some of a call's tokens, so it is given that position as an input of its own.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.modeling_rope_utils import dynamic_rope_update

REACH = "furthest_position"
_LONG = "longrope"
# transformers' own choice of frequencies, with nothing after it.
_update = dynamic_rope_update(lambda *args, **kwargs: None)


def is_long(config: Any) -> bool:
    settings = vars(vars(config).get("text_config") or config).get("rope_parameters") or {}
    groups = settings, *settings.values()  # A model may have them for each type of layer.
    return any(type(each) is dict and each.get("rope_type") == _LONG for each in groups)


def fix_frequencies(copied: nn.Module, furthest: Tensor) -> None:
    """Give a copy of a model the frequencies for a call, and stop it from choosing again."""
    layer: Any
    for layer in copied.modules():
        kinds = vars(layer).get("rope_type")
        by_type = kinds if type(kinds) is dict else {None: kinds}
        # A layer with no such wrapper chooses in some way of its own.
        if _LONG not in by_type.values() or not _is_updated(type(layer).forward):
            continue
        layer._buffers.update({name: each.clone() for name, each in layer._buffers.items()})
        for layer_type in (name for name, kind in by_type.items() if kind == _LONG):
            _update(layer, furthest, furthest, layer_type)
        fixed = {name: "default" if kind == _LONG else kind for name, kind in by_type.items()}
        layer.rope_type = fixed.get(None, fixed)


def _is_updated(forward: Any) -> bool:
    if forward.__code__ is _update.__code__:
        return True
    return hasattr(forward, "__wrapped__") and _is_updated(forward.__wrapped__)
