"""A language model's preallocated keys and values, and the operator that attends over them.

A graph sees a flat row of tokens and calls `accel::attend` once for each layer. The operator finds
the `Pool` through `current`, so neither the cache's size nor the tokens' sequences are part of a
build. Running a step again writes the same slots, so it is harmless.

Sequences that began with one prompt, such as beams, are a family and share its slots. A mask says
which slots each sequence sees, so reordering them moves no keys.
"""

from __future__ import annotations

import contextvars
from dataclasses import dataclass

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
    mask:         (sequence, slot), 0 where the slot is seen and -inf elsewhere
    tokens:       (token, 3), each one's family, sequence and slot; all -1 for the padding, which
                  comes last. A token sees no slot after its own.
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
        self.tokens = self._zeros((tokens, 3), torch.int32)
        self._places = np.zeros((0, 3), np.int64)
        self._batches: dict[int, _Batch] = {}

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

    def batch(self, group: int, dtype: torch.dtype) -> _Batch:
        if group not in self._batches:
            self._batches[group] = _Batch.of(self._places, self.mask, group, dtype)
        return self._batches[group]

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            if self.device.type != "cpu":
                return torch.zeros(shape, dtype=dtype, device=self.device)
            # NumPy leaves the zeroing of fresh pages to the system, where PyTorch does it again.
            return torch.from_numpy(np.zeros(shape, np.float32)).view(dtype)


current: contextvars.ContextVar[Pool] = contextvars.ContextVar("kv_cache")


@dataclass(frozen=True)
class _Batch:
    """A step's tokens laid out by family, for PyTorch's attention. All layers share it."""

    families: slice
    family: Tensor  # From the slice's start.
    line: Tensor
    slot: Tensor
    lines: int
    mask: Tensor  # (family, 1, line * query head in the group, slot)

    @classmethod
    def of(cls, places: np.ndarray, seen: Tensor, group: int, dtype: torch.dtype) -> _Batch:
        families, sequences, slots = places.T
        first, stop, used = int(families.min()), int(families.max()) + 1, int(slots.max()) + 1
        lines = np.tril(families[:, None] == families, -1).sum(axis=1)
        family, sequence, slot, line = (
            torch.tensor(each, device=seen.device)
            for each in (families - first, sequences, slots, lines)
        )
        later = torch.arange(used, device=seen.device) > slot[:, None]
        mask = seen.new_zeros((stop - first, int(lines.max()) + 1, used))
        mask[family, line] = seen[sequence, :used].masked_fill(later, -torch.inf)
        grouped = mask.repeat_interleave(group, dim=1)[:, None].to(dtype)
        return cls(slice(first, stop), family, line, slot, mask.shape[1], grouped)


def _attend(q: Tensor, k: Tensor, v: Tensor, layer: int, scale: float, decoding: bool) -> Tensor:
    pool, (_, heads, key_size), value_size = current.get(), k.shape, v.shape[2]
    keys, values = pool.layer(layer, heads, key_size, value_size)
    batch, out = pool.batch(q.shape[1] // heads, keys.dtype), _result(q, k, v).zero_()
    count, used = len(batch.slot), batch.mask.shape[3]
    keys, values = keys[batch.families, :, :used], values[batch.families, :, :used]
    keys[batch.family, :, batch.slot] = k[:count].to(keys.dtype)
    values[batch.family, :, batch.slot] = v[:count].to(keys.dtype)
    # The query heads of a group become more lines, so that each key is read once.
    queries = keys.new_zeros((len(keys), heads, batch.lines, q.shape[1] // heads, key_size))
    queries[batch.family, :, batch.line] = q[:count].unflatten(1, (heads, -1)).to(keys.dtype)
    with torch.autocast(pool.device.type, enabled=False):
        result = functional.scaled_dot_product_attention(
            queries.flatten(2, 3), keys, values, batch.mask, scale=scale
        )
    out[:count] = result.unflatten(2, (batch.lines, -1))[batch.family, :, batch.line].flatten(1, 2)
    return out


def _result(q: Tensor, k: Tensor, v: Tensor, *settings: object) -> Tensor:
    return v.new_empty((*q.shape[:2], v.shape[2]))


# Tensors are (token, head, channel). `decoding` says that each sequence has one token at most.
torch.library.define(
    "accel::attend",
    "(Tensor q, Tensor k, Tensor v, int layer, float scale, bool decoding) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("accel::attend", "default", _attend)
torch.library.register_fake("accel::attend", _result)
attend = torch.ops.accel.attend
