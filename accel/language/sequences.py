"""Where each sequence's keys and values lie in a `Pool`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from accel.kv_cache import Pool

# The most tokens in one step. On a CPU, a step of this many takes about as long as a short prompt
# does eagerly, and its arithmetic still hides the reading of the weights.
_CPU_CHUNK, _GPU_CHUNK = 48, 512
# Shared out between the families, so that a large batch of short prompts stays small.
_SPARE_SLOTS = 512


def chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK


@dataclass(frozen=True, eq=False)
class Sequences:
    """Immutable, as are the slots that it names, so a failed call leaves the cache as it was."""

    pool: Pool
    families: np.ndarray  # (sequence,)
    slots: np.ndarray  # (sequence, position), rising along each sequence.
    dtypes: tuple[torch.dtype, ...] = ()  # Of the keys and the values, as eager would keep them.
    # Every layer is asked for the same change, and must get the same object.
    _changes: dict[object, Sequences] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def empty(cls, families: np.ndarray, slots: int, like: Tensor) -> Sequences:
        count = int(families.max()) + 1
        size = count, len(families), slots + _SPARE_SLOTS // count
        pool = Pool(*size, chunk_size(like.device), like)
        return cls(pool, families, np.zeros((len(families), 0), np.int64))

    @classmethod
    def holding(
        cls, layers: Sequence[tuple[Tensor, Tensor]], length: int, like: Tensor
    ) -> Sequences:
        """Copy in keys and values of (sequence, head, position, channel), which end at `length`.

        Equal neighbouring sequences, as beams are before they part, become one family.
        """
        leaders = leaders_of([tensor for layer in layers for tensor in layer])
        rows, families = np.unique(leaders, return_inverse=True)
        pool, picks = cls.empty(families, length, like).pool, rows.tolist()
        for number, (keys, values) in enumerate(layers):
            if len(rows) < len(leaders):
                keys, values = keys[picks], values[picks]
            _fill(pool, number, keys, values, start=length - keys.shape[2])
        slots, dtypes = np.tile(np.arange(length), (len(leaders), 1)), [x.dtype for x in layers[0]]
        return cls(pool, families, slots, tuple(dtypes))

    @property
    def length(self) -> int:
        return self.slots.shape[1]

    def read(self, layer: int, start: int = 0) -> list[Tensor]:
        """A copy of a layer's keys and values, as `holding` takes them."""
        families, slots = (
            torch.tensor(index, device=self.pool.device)
            for index in (self.families[:, None], self.slots[:, start:])
        )
        return [
            pooled[families, :, slots].transpose(1, 2).to(dtype).contiguous()
            for pooled, dtype in zip(self.pool.layers[layer], self.dtypes, strict=True)
        ]

    def picked(self, rows: list[int]) -> Sequences:
        if (key := tuple(rows)) not in self._changes:
            self._changes[key] = replace(self, families=self.families[rows], slots=self.slots[rows])
        return self._changes[key]

    def cropped(self, length: int) -> Sequences:
        return self._changes.setdefault(length, replace(self, slots=self.slots[:, :length]))

    def extended(self, count: int, leaders: np.ndarray) -> Sequences:
        """Give each sequence `count` more slots: new ones, or those of its leader, an equal one."""
        # Plain lists, since NumPy takes longer to start than these loops take for each token.
        families, free = self.families.tolist(), [0] * self.pool.families
        lasts = self.slots[:, -1].tolist() if self.length else []
        for family, last in zip(families, lasts, strict=False):
            free[family] = max(free[family], last + 1)
        rows, new = leaders.tolist(), {}
        for row in sorted(set(rows)):
            start = free[families[row]]
            new[row], free[families[row]] = range(start, start + count), start + count
        slots = np.concatenate([self.slots, [new[row] for row in rows]], axis=1)
        return replace(self, pool=self._with_capacity(max(free)), slots=slots)

    def with_room(self) -> Sequences:
        """In a pool whose mask has a row for each of them."""
        pool = self._with_capacity(self.length)
        return self if pool is self.pool else replace(self, pool=pool)

    def show(self, seen: np.ndarray) -> None:
        """Fill in the pool's mask. `seen` is (sequence, position)."""
        used = int(self.slots[:, -1].max()) + 1
        mask = np.full((len(seen), used), -np.inf, np.float32)
        places = np.where(seen, np.arange(self.length, dtype=np.float32), -np.inf)
        mask[np.arange(len(seen))[:, None], self.slots] = places
        self.pool.mask[: len(seen), :used] = torch.from_numpy(mask)

    def places(self, rows: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The pool's `tokens` for a span of positions in each of some sequences."""
        owners, own = np.divmod(np.arange(len(rows) * (stop - start)), stop - start)
        owners, own = rows[owners], own + start
        return np.array([self.families[owners], owners, self.slots[owners, own], own]).T

    def _with_capacity(self, slots: int) -> Pool:
        old = self.pool
        if slots <= old.slots and len(self.families) <= old.sequences:
            return old
        like = torch.empty(0, dtype=old.dtype, device=old.device)
        size = old.families, len(self.families), max(2 * slots, old.slots)
        pool = Pool(*size, len(old.tokens), like)
        for number, layer in old.layers.items():
            _fill(pool, number, *layer)
        return pool


def leaders_of(tensors: Sequence[Tensor]) -> np.ndarray:
    """For each row of the tensors, the first of a run of equal ones."""
    leaders = np.arange(len(tensors[0]))
    for row in range(1, len(leaders)):
        if all(torch.equal(tensor[row - 1], tensor[row]) for tensor in tensors):
            leaders[row] = leaders[row - 1]
    return leaders


def step_width(rows: int, chunk: int) -> int:
    """For one token of each row. Batch sizes share a build up to the next power of two."""
    return min(1 << (rows - 1).bit_length(), chunk)


def _fill(pool: Pool, number: int, keys: Tensor, values: Tensor, start: int = 0) -> None:
    _, heads, length, key_size = keys.shape
    targets = pool.layer(number, heads, key_size, values.shape[3])
    for target, source in zip(targets, (keys, values), strict=True):
        target[:, :, start : start + length] = source
