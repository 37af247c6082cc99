"""All that one captured call depends on outside its component's layers."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping

import torch

from accel.guard.follow import Follower
from accel.guard.reads import Reads
from accel.guard.state import Describer
from accel.guard.versions import Reading, Tracked
from accel.protocol import Weight


class Footprint:
    """Equal digests mean that the same code would run, on equal globals and settings.

    `tensors` are those held in lists, closures or globals. Like weights, they have names and are
    never part of a graph.
    """

    def __init__(self, state: Describer, reads: Reads) -> None:
        follower = Follower(state)
        follower.follow(reads)
        describer, self.reads = follower.describer, reads
        self.digest = hashlib.sha256(repr(follower.facts).encode()).hexdigest()
        self.problem, self.has_arrays = describer.problem, describer.has_arrays
        self.tensors = {f"held {n}": tensor for n, tensor in enumerate(describer.tensors)}
        self.names = {id(tensor): name for name, tensor in self.tensors.items()}
        self.watch = describer.watch
        self.watch.start()
        self._reading: Reading | None = None
        self._weights: Mapping[str, Weight] | None = None

    def weights(self, names: Iterable[str], others: Mapping[str, Weight]) -> Mapping[str, Weight]:
        """The named tensors beside `others`. It is the same object while none of them changes."""
        if not names:
            return others
        if self._weights is None or not (self._reading and self._reading.holds()):
            used: dict[str, torch.Tensor] = {name: self.tensors[name] for name in names}
            self._reading = reading = Reading(used.values())
            held = {name: Tracked(reading.of(tensor), tensor) for name, tensor in used.items()}
            self._weights = {**others, **held}
        return self._weights
