"""Layers that keep no int16 copy of their weights.

Each is packed into a shared buffer just before its product, or else keeps a `Narrow` copy.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import torch

from accel.protocol import Weight

from ...runtime.memory import ArenaCache, Memory
from ...runtime.plan import Buffer, Plan
from ...runtime.weights import Prepared, PreparedWeights
from .narrow import Narrow, can_narrow, is_narrow
from .packing import Packer, pieces_of, readable
from .room import Room
from .templates import Templates

# A component's copies up to this size are kept without asking how much memory is free.
ALWAYS_KEPT_BYTES = 16 * 2**20
# With this much work for each weight, as from 512 rows, packing anew is a small part of a call.
BUSY_FLOPS = 1024
# A narrow copy takes at most about this much of an int16 one.
NARROW_SHARE = 0.6


class Streams:
    """`buffers` has the numbers of a plan's packed weights that need not be prepared."""

    def __init__(
        self, plan: Plan, prepared: Mapping[int, Prepared], shared: PreparedWeights
    ) -> None:
        self._plan, self._prepared, self._shared = plan, prepared, shared
        self.buffers: set[int] = set()
        self._streamed: set[int] = set()
        self._narrow: dict[int, Narrow] = {}
        # Held from now on, or they would go with a program that this one replaces.
        narrow = {step.args[0].buffer for step in plan.steps if can_narrow(step)}
        self._forms = {number: shared.other_form(plan.buffers[number], Narrow) for number in narrow}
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
        narrow = set(self._forms)
        narrow -= {view.buffer for step in steps if not can_narrow(step) for view in step.args}
        narrow = {number for number in narrow if is_narrow(buffers[number], weights)}
        in_files = {number: _bytes_in_files(buffers[number], weights) for number in sizes}
        room, streamed = Room(), set()
        arenas.weight_bytes += sum(buffers[number].bytes for number in {*sizes, *narrow})
        if arenas.weight_bytes > ALWAYS_KEPT_BYTES:
            room.measure(working, sum(in_files.values()))
            if self._is_busy():
                streamed = {n for n in sizes if _is_read_as_it_lies(buffers[n], weights)}
        for number in sorted(narrow - streamed):
            value = self._forms[number]
            if room.take(0 if value.is_made else buffers[number].bytes * NARROW_SHARE):
                self._narrow[number] = value
        rest = sizes.keys() - streamed - self._narrow.keys()
        # The slowest to pack come first, and then those whose copies add least.
        ranks = {n: (_is_quick(buffers[n], weights), -in_files[n] / sizes[n], n) for n in rest}
        for number in sorted(rest, key=ranks.__getitem__):
            if not room.take(sizes[number], in_files[number]):
                streamed.add(number)
        self._staging = arenas.take("staging", max((sizes[n] for n in streamed), default=0))
        for at, number in self._readers(streamed):
            pack = functools.partial(self._pack, buffers[number])
            templates.repack(at, self._staging.bytes.data_ptr(), pack)
        self._streamed = streamed

    def follow(self, packer: Packer, weights: Mapping[str, Weight], templates: Templates) -> None:
        """Whenever the weights have changed, perhaps to another format."""
        self._source, buffers = (packer, weights), self._plan.buffers
        narrow = {n: x for n, x in self._narrow.items() if is_narrow(buffers[n], weights)}
        self._shared.refresh(narrow.values(), weights)  # type: ignore[arg-type]
        for at, number in self._readers(self._narrow):
            value = narrow.get(number)
            templates.narrow(at, value.operand if value else None, value.sizes if value else ())
        self.buffers = self._streamed | narrow.keys()

    def _readers(self, buffers: Collection[int]) -> list[tuple[int, int]]:
        """The numbers of the steps that multiply by these, each with its buffer's."""
        firsts = (
            (at, step.args[0].buffer) for at, step in enumerate(self._plan.steps) if step.args
        )
        return [(at, number) for at, number in firsts if number in buffers]

    def _is_busy(self) -> bool:
        lasts = (self._plan.buffers[number].recipe[-1] for number in self._prepared)
        launches = [last.attrs for last in lasts if last.op == "pack"]
        count = sum(each["parts"] * each["columns"] * each["length"] for each in launches)
        return sum(step.attrs.get("flops", 0) for step in self._plan.steps) >= BUSY_FLOPS * count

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


def _bytes_in_files(buffer: Buffer, weights: Mapping[str, Weight]) -> int:
    return sum(
        getattr(weights[name], "row_bytes_in_file", 0) * (stop - start)
        for name, start, stop in pieces_of(buffer.recipe) or ()
    )


def _is_quick(buffer: Buffer, weights: Mapping[str, Weight]) -> bool:
    """Whether it is packed with no work in PyTorch, apart from folding any LoRA."""
    pieces = pieces_of(buffer.recipe) or []
    is_plain = not any(getattr(weights[piece.name], "encoded", None) for piece in pieces)
    return bool(pieces) and (is_plain or _is_read_as_it_lies(buffer, weights))
