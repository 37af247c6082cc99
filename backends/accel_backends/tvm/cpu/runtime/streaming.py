"""Layers that keep no packed copy: each is packed into a shared buffer just before its product."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from accel.protocol import Weight
from accel.support import memory

from ...runtime.memory import ArenaCache, Memory
from ...runtime.plan import Buffer, Plan
from ...runtime.weights import Prepared
from .packing import Packer, pieces_of, readable
from .templates import Templates

# Copies up to this size are kept without asking how much memory is free.
ALWAYS_KEPT_BYTES = 16 * 2**20
# Copies leave this much for other components and their checks. Where that is not free, they take
# a third of what is, but never the last of it.
SPARE_BYTES, LAST_BYTES = 3 * memory.GIB, memory.GIB
# With this much work for each weight, as from 512 rows, packing anew is a small part of a call.
BUSY_FLOPS = 1024


class Streams:
    """`buffers` has the numbers of a plan's packed weights that are made anew in each call."""

    def __init__(self, plan: Plan, prepared: Mapping[int, Prepared]) -> None:
        self._plan, self._prepared = plan, prepared
        self.buffers: set[int] = set()
        self._staging, self._has_chosen = Memory(0), False
        self._source: tuple[Packer, Mapping[str, Weight]]

    @property
    def missing_bytes(self) -> int:
        """The least that the weights which are not prepared yet can take."""
        optional = self._optional()
        needed = {self._prepared[n] for n in self._prepared if n not in optional}
        # The largest is packed, perhaps from a copy in fp32.
        least = min(sum(optional.values()), 3 * max(optional.values(), default=0))
        return sum(value.missing_bytes for value in needed) + least

    def choose(
        self, weights: Mapping[str, Weight], working: int, templates: Templates, arenas: ArenaCache
    ) -> None:
        """Only once, before the first call, which takes `working` bytes besides the weights."""
        if self._has_chosen:
            return
        self._has_chosen = True
        sizes, buffers, steps = self._optional(), self._plan.buffers, self._plan.steps
        if sum(sizes.values()) <= ALWAYS_KEPT_BYTES:
            return
        quantised = {number for number in sizes if _is_read_as_it_lies(buffers[number], weights)}
        launches = [buffers[number].recipe[-1].attrs for number in sizes]
        count = sum(each["parts"] * each["columns"] * each["length"] for each in launches)
        is_busy = sum(step.attrs.get("flops", 0) for step in steps) >= BUSY_FLOPS * count
        streamed = set(quantised) if is_busy else set()
        free = memory.free_bytes() - working
        room = max(free - SPARE_BYTES, min(free // 3, free - LAST_BYTES))
        # Those that are slowest to pack come first.
        for number in sorted(
            sizes.keys() - streamed, key=lambda n: (_is_quick(buffers[n], weights), n)
        ):
            if sizes[number] <= room:
                room -= sizes[number]
            else:
                streamed.add(number)
        self._staging = arenas.take("staging", max((sizes[n] for n in streamed), default=0))
        for at, step in enumerate(steps):
            if step.args and (number := step.args[0].buffer) in streamed:
                pack = functools.partial(self._pack, buffers[number])
                templates.repack(at, self._staging.bytes.data_ptr(), pack)
        self.buffers = streamed

    def follow(self, packer: Packer, weights: Mapping[str, Weight]) -> None:
        self._source = packer, weights

    def _pack(self, buffer: Buffer) -> None:
        packer, weights = self._source
        packer(buffer.recipe, weights, self._staging.bytes[: buffer.bytes].view(torch.float32))

    def _optional(self) -> dict[int, int]:
        """The sizes of the packed weights that no build has made yet."""
        buffers = self._plan.buffers
        packed = (n for n in self._prepared if buffers[n].recipe[-1].op == "pack")
        return {n: size for n in packed if (size := self._prepared[n].missing_bytes)}


def _is_read_as_it_lies(buffer: Buffer, weights: Mapping[str, Weight]) -> bool:
    """Whether it is made of quantised weights alone, which a kernel decodes."""
    pieces, launch = pieces_of(buffer.recipe) or [], buffer.recipe[-1].attrs
    return bool(pieces) and all(readable(weights[piece.name], launch) for piece in pieces)


def _is_quick(buffer: Buffer, weights: Mapping[str, Weight]) -> bool:
    """Whether it is packed with no work in PyTorch, apart from folding any LoRA."""
    pieces = pieces_of(buffer.recipe) or []
    is_plain = not any(getattr(weights[piece.name], "encoded", None) for piece in pieces)
    return bool(pieces) and (is_plain or _is_read_as_it_lies(buffer, weights))
