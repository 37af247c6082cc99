"""A lower bound on a call's memory. It allocates nothing, so it is safe for any size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from accel.dispatch.admission import InsufficientMemoryError
from accel.support import memory
from accel.support.memory import GIB

# A picture's copies in fp32, and one narrow layer. Real models need many times more.
_BYTES_PER_PIXEL = 128
# A layer's input and result, and those of a feed-forward block that is four times as wide.
_STATES_PER_TOKEN = 12
# The logits, and the scores that a search makes of them, in fp32.
_BYTES_PER_LOGIT = 3 * 4
_SMALLEST_SIDE = 8


def require_pictures(count: int, width: int, height: int) -> None:
    needed = count * width * height * _BYTES_PER_PIXEL
    require_bytes(needed, f"A batch of {count} at {width}x{height}")


def require_tokens(model: Any, batch: int, prompt: int, beams: int = 1, new: int = 0) -> None:
    needed = batch * beams * (prompt + new) * torch.int64.itemsize
    if model.device.type == "cpu":  # A GPU that runs out of memory raises an error of its own.
        config, itemsize = model.config.get_text_config(), model.dtype.itemsize
        states = batch * prompt * _size(config, "hidden_size") * _STATES_PER_TOKEN * itemsize
        cache = batch * (prompt + beams * new) * _cached_values(config) * itemsize
        logits = batch * beams * _size(config, "vocab_size") * _BYTES_PER_LOGIT
        needed += max(states, cache + logits if new else 0)
    call = f"A batch of {batch} with {prompt + new} tokens{f' and {beams} beams' * (beams > 1)}"
    require_bytes(needed, call, "Use a smaller batch, or fewer tokens or beams.")


def require_bytes(needed: int, call: str, remedy: str = "Use a smaller size or batch.") -> None:
    if needed > memory.ALWAYS_FITS and needed > (free := memory.free_bytes()):
        raise InsufficientMemoryError(
            f"{call} would run out of memory: it needs over {needed / GIB:,.1f} GiB, and "
            f"{free / GIB:.1f} GiB is free. {remedy}"
        )


def pictures_of(pipe: Any, example: Mapping[str, Any]) -> tuple[int, int, int]:
    """How many a pipeline's call draws, and their width and height."""
    prompts = example.get("prompt"), example.get("prompt_embeds")
    count = next((len(each) for each in prompts if isinstance(each, list | torch.Tensor)), 1)
    count *= _count(example, "num_images_per_prompt") * _count(example, "batch_size")
    side = _default_side(pipe)
    return count, _count(example, "width", side), _count(example, "height", side)


def tokens_of(example: Mapping[str, Any]) -> tuple[int, int, int, int]:
    """The batch, the prompt's length, the beams and the new tokens of a call of `generate`."""
    given: Any = (example.get(name) for name in ("input_ids", "inputs", "inputs_embeds"))
    batch, prompt = next((x.shape[:2] for x in given if getattr(x, "ndim", 0) > 1), (1, 1))
    beams = max(_count(example, "num_beams"), _count(example, "num_return_sequences"))
    return batch, prompt, beams, _count(example, "max_new_tokens")


def input_bytes(example: Mapping[str, Any]) -> int:
    """A call gets dense copies, however little an expanded tensor takes."""
    tensors = filter(torch.is_tensor, tree_leaves(dict(example)))
    return sum(x.numel() * x.itemsize for x in tensors if x.is_cpu and x.layout is torch.strided)


def _count(example: Mapping[str, Any], name: str, default: int = 1) -> int:
    try:
        return int(example[name])
    except (KeyError, TypeError, ValueError):  # The model reports a wrong type itself.
        return default


def _default_side(pipe: Any) -> int:
    """A guess that is never too large. The `sample_size` of a model of sound is not a side."""
    unet, side = getattr(pipe, "unet", None), getattr(pipe, "default_sample_size", None)
    if isinstance(getattr(unet, "conv_in", None), torch.nn.Conv2d):
        side = getattr(unet, "config", {}).get("sample_size")
    return side * getattr(pipe, "vae_scale_factor", 1) if isinstance(side, int) else _SMALLEST_SIDE


def _cached_values(config: Any) -> int:
    """For one token. A layer with a sliding window or a recurrent state keeps no more for it."""
    if kinds := getattr(config, "layer_types", None):
        layers = kinds.count("full_attention")
    else:
        layers = 0 if _size(config, "sliding_window") else _size(config, "num_hidden_layers")
    heads = _size(config, "num_attention_heads")
    size = _size(config, "head_dim") or _size(config, "hidden_size") // max(heads, 1)
    if _size(config, "multi_query"):
        heads = 1
    return 2 * layers * (_size(config, "num_key_value_heads") or heads) * size


def _size(config: Any, name: str) -> int:
    """0 if the model has no such setting, or one for each layer."""
    try:
        return int(getattr(config, name))
    except Exception:  # transformers has an error of its own for the second.
        return 0
