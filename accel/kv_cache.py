"""A language model's preallocated keys and values, and the operator that attends over them.

A graph sees a flat row of tokens and calls `accel::attend` once for each layer. The operator finds
the `Pool` through `current`, so neither the cache's size nor the tokens' sequences are part of a
build. Running a step again writes the same slots, so it is harmless.

Sequences that began with one prompt, such as beams, are a family and share its slots. A mask says
which slots each sequence sees, so reordering them moves no keys.

An encoder-decoder has a second pool, `encoded`, which `accel::cross_attend` only reads.
"""

from __future__ import annotations

import contextvars
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from accel.errors import UnsupportedError

# Kernels may read this many slots past the last one in use.
SLACK = 8


class Pool:
    """What one step reads and writes. Its tensors stay in place, so a backend may bind to them.

    keys, values: by layer, (family, head, slot, channel)
    mask:         (sequence, slot), the slot's place in the text where it is seen, and -inf
                  elsewhere. A place is never above its slot.
    tokens:       (token, 4), each one's family, sequence, slot and place; all -1 for the padding,
                  which comes last. A token sees no slot after its own.
    """

    def __init__(
        self, families: int, sequences: int, slots: int, tokens: int, like: Tensor
    ) -> None:
        self.families, self.sequences, self.slots = families, sequences, slots
        self.device = like.device
        # Most CPUs have no 16-bit arithmetic.
        self.dtype = torch.float32 if like.is_cpu else like.dtype
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.mask = self._zeros((sequences, slots + SLACK), torch.float32)
        self.tokens = self._zeros((tokens, 4), torch.int32)
        self._places = np.zeros((0, 4), np.int64)
        self._batches: dict[tuple[int, int], _Batch] = {}

    def layer(
        self, number: int, heads: int, key_size: int, value_size: int
    ) -> tuple[Tensor, Tensor]:
        if number not in self.layers:
            shape = self.families, heads, self.slots + SLACK
            self.layers[number] = (
                self._zeros((*shape, key_size), self.dtype),
                self._zeros((*shape, value_size), self.dtype),
            )
        keys, values = self.layers[number]
        if (keys.shape[1], keys.shape[3], values.shape[3]) != (heads, key_size, value_size):
            raise UnsupportedError("its cache comes from a model with other attention heads")
        return keys, values

    def place(self, places: np.ndarray) -> None:
        """Fill in `tokens` for the next step."""
        table = np.full(self.tokens.shape, -1, np.int32)
        table[: len(places)] = places
        self.tokens.copy_(torch.from_numpy(table))
        self._places, self._batches = places, {}

    def batch(self, group: int, window: int) -> _Batch:
        if (key := (group, window)) not in self._batches:
            self._batches[key] = _Batch.of(self._places, self.mask, group, window, self.dtype)
        return self._batches[key]

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            if self.device.type != "cpu":
                return torch.zeros(shape, dtype=dtype, device=self.device)
            # NumPy leaves the zeroing of fresh pages to the system, where PyTorch does it again.
            return torch.from_numpy(np.zeros(shape, np.float32)).view(dtype)


current: contextvars.ContextVar[Pool] = contextvars.ContextVar("kv_cache")
encoded: contextvars.ContextVar[Pool] = contextvars.ContextVar("encoded")


@dataclass(frozen=True)
class _Batch:
    """A step's tokens laid out by family, for PyTorch's attention. All layers share it."""

    families: slice
    family: Tensor  # From the slice's start.
    line: Tensor
    slot: Tensor
    places: Tensor  # (family, line, slot)
    mask: Tensor  # (family, 1, line * query head in the group, slot)

    @classmethod
    def of(
        cls, table: np.ndarray, seen: Tensor, group: int, window: int, dtype: torch.dtype
    ) -> _Batch:
        families, sequences, slots, own = table.T
        first, stop, used = int(families.min()), int(families.max()) + 1, int(slots.max()) + 1
        lines = np.tril(families[:, None] == families, -1).sum(axis=1)
        earliest = (own - window + 1).clip(min=0) if window else 0 * own
        family, sequence, slot, line, start = (
            torch.tensor(each, device=seen.device)
            for each in (families - first, sequences, slots, lines, earliest)
        )
        rows = seen[sequence, :used]
        hidden = (torch.arange(used, device=seen.device) > slot[:, None]) | (rows < start[:, None])
        places = seen.new_zeros((stop - first, int(lines.max()) + 1, used))
        places[family, line] = rows.masked_fill(hidden, -torch.inf)
        mask = places.clamp(max=0).repeat_interleave(group, dim=1)[:, None].to(dtype)
        return cls(slice(first, stop), family, line, slot, places, mask)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: int,
    scale: float,
    decoding: bool,
    window: int = 0,
    cap: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    pool = current.get()
    batch = pool.batch(q.shape[1] // k.shape[1], window)
    stored = pool.layer(layer, k.shape[1], k.shape[2], v.shape[2])
    for pooled, new in zip(stored, (k, v), strict=True):
        pooled[batch.families][batch.family, :, batch.slot] = new[: len(batch.slot)].to(pool.dtype)
    return _read(batch, q, *stored, scale, cap, bias, _result(q, k, v))


def _cross_attend(
    q: Tensor, layer: int, key_heads: int, value_size: int, scale: float, cap: float
) -> Tensor:
    pool, out = encoded.get(), _cross_result(q, layer, key_heads, value_size)
    stored = pool.layer(layer, key_heads, q.shape[2], value_size)
    return _read(pool.batch(q.shape[1] // key_heads, 0), q, *stored, scale, cap, None, out)


def _read(
    batch: _Batch,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    cap: float,
    bias: Tensor | None,
    out: Tensor,
) -> Tensor:
    (families, lines, used), heads, count = batch.places.shape, keys.shape[1], len(batch.slot)
    keys, values = keys[batch.families, :, :used], values[batch.families, :, :used]
    # The query heads of a group become more lines, so that each key is read once.
    queries = keys.new_zeros((families, heads, lines, q.shape[1] // heads, q.shape[2]))
    queries[batch.family, :, batch.line] = q[:count].unflatten(1, (heads, -1)).to(keys.dtype)
    queries, mask = queries.flatten(2, 3), batch.mask
    if bias is not None:
        picked = bias.unflatten(0, (heads, -1))[:, :, batch.places.clamp(min=0).long()]
        mask = mask + picked.permute(2, 0, 3, 1, 4).flatten(2, 3).to(keys.dtype)
    with torch.autocast(keys.device.type, enabled=False):
        if cap:
            scores = (queries @ keys.mT * (scale / cap)).tanh() * cap + mask
            result = torch.ops.aten._safe_softmax(scores.float(), -1).to(values.dtype) @ values
        else:
            result = functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=scale
            )
    out[:count] = result.unflatten(2, (lines, -1))[batch.family, :, batch.line].flatten(1, 2)
    out[count:] = 0
    return out


def _result(q: Tensor, k: Tensor, v: Tensor, *settings: object) -> Tensor:
    return v.new_empty((*q.shape[:2], v.shape[2]))


def _cross_result(q: Tensor, layer: int, heads: int, value_size: int, *settings: object) -> Tensor:
    return q.new_empty((*q.shape[:2], value_size))


def _define(name: str, arguments: str, function: Any, fake: Any) -> Any:
    schema, tags = f"({arguments}) -> Tensor", (torch.Tag.cudagraph_unsafe,)
    torch.library.define(f"accel::{name}", schema, tags=tags)
    torch.library.impl(f"accel::{name}", "default", function)
    torch.library.register_fake(f"accel::{name}", fake)
    return getattr(torch.ops.accel, name)


# Tensors are (token, head, channel). `decoding` says that each sequence has one token at most.
# A token sees the last `window` places, and a score s becomes cap tanh(s / cap); 0 turns either
# off. Then `bias`, of (head, place), is added. It is only for decoding.
attend = _define(
    "attend",
    "Tensor q, Tensor k, Tensor v, int layer, float scale, bool decoding, "
    "int window=0, float cap=0., Tensor? bias=None",
    _attend,
    _result,
)
# Each sequence has one token at most.
cross_attend = _define(
    "cross_attend",
    "Tensor q, int layer, int key_heads, int value_size, float scale, float cap",
    _cross_attend,
    _cross_result,
)
