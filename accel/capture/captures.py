"""What tracing a call finds besides its graph. It is stored, so that a warm start never traces."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from accel import sizes
from accel.capture.call import Call
from accel.capture.numbers import Expression, as_tensor, outcome
from accel.capture.placement import Placement
from accel.guard.footprint import Footprint
from accel.guard.reads import Reads
from accel.guard.snapshot import Snapshot
from accel.guard.versions import Tracked
from accel.store import digest

_FACTS, _CONSTANTS = "capture.json", "constants.safetensors"
REQUIRES_GRAD = "Tensor.requires_grad"  # Among a call's reads, if it has asked any tensor that.


@dataclass(frozen=True, eq=False)
class Premises:
    """What a trace took for granted: the code and state that it read, and the numbers' outcomes."""

    reads: Reads
    digest: str  # Of their footprint.
    conditions: list[Expression]
    outcomes: list[str | None]

    def footprint(self, snapshot: Snapshot) -> Footprint | None:
        """None if the code or the state is no longer the same."""
        footprint = snapshot.footprints.get(self)
        if footprint is None or footprint.watch.changed():
            footprint = snapshot.footprints[self] = Footprint(snapshot.describer, self.reads)
        return footprint if footprint.digest == self.digest else None


def outcomes_of(
    conditions: Sequence[Expression], call: Call, snapshot: Snapshot, footprint: Footprint
) -> list[str | None]:
    """Each condition's value, and which held tensor each input is, since code may test `is`."""
    owned = [footprint.names.get(each) or snapshot.names.get(each) for each in call.firsts]
    if REQUIRES_GRAD in footprint.reads.attributes:
        tensors = *call.tensors, *snapshot.weights, *footprint.tensors.values()
        owned.append(bytes([tensor.requires_grad for tensor in tensors]).hex())
    return [outcome(condition, call.leaves) for condition in conditions] + owned


class Opening(NamedTuple):
    """What makes a capture hold for other sizes, in the text that `accel.sizes` writes."""

    shapes: list[list[int | str]]  # The call's tensors', with a symbol's name for an open size.
    conditions: str
    facts: str  # The capture's fields that depend on sizes.
    fingerprint: str

    @property
    def axes(self) -> list[list[tuple[int, int]]]:
        """Those that have each symbol."""
        by_name: dict[str, list[tuple[int, int]]] = {}
        for number, shape in enumerate(self.shapes):
            for axis, size in enumerate(shape):
                if isinstance(size, str):
                    by_name.setdefault(size, []).append((number, axis))
        return list(by_name.values())

    def sizes_in(self, shapes: Sequence[Sequence[int]]) -> dict[str, int] | None:
        found: dict[str, int] = {}
        for wanted, size in zip(chain(*self.shapes), chain(*shapes), strict=True):
            if size != (found.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                return None
        with contextlib.suppress(ArithmeticError):
            return found if sizes.evaluate(self.conditions, found) else None
        return None


@dataclass(frozen=True, eq=False)
class Capture:
    """The graph's results are the `outputs`, and then one boolean for each of its assertions."""

    premises: Premises
    fingerprint: str
    peak_bytes: int  # About what eager needs besides the weights and the inputs.
    largest_bytes: int  # Of one operator's result.
    flops: int
    inputs: list[int]  # Positions among the call's leaves.
    structure: Any  # `Replay` explains this and `changed`.
    changed: list[int]
    outputs: list[tuple[list[int], str]]  # Shapes and dtypes.
    placements: list[Placement]
    held: list[str]  # The footprint's tensors that the graph takes.
    constants: dict[str, Tracked]  # Those that the code makes, each named by a hash of its values.
    normed: list[int]  # Which of the snapshot's hooks of `weight_norm` it runs.
    opening: Opening | None = None

    def at(self, shapes: Sequence[Sequence[int]]) -> Capture | None:
        """An open capture for a call of these shapes, if it holds for them."""
        if not (self.opening and (found := self.opening.sizes_in(shapes))):
            return None
        fingerprint = digest([self.opening.fingerprint, found])
        facts = sized_facts(**sizes.loads(self.opening.facts, found))
        return replace(self, fingerprint=fingerprint, **facts)

    def agrees_with(self, traced: Capture) -> bool:
        """Whether a build of that trace's graph can stand in for one of this."""
        if not self.opening:
            return self.fingerprint == traced.fingerprint
        ours, theirs = ((x.inputs, x.held, x.constants.keys(), x.outputs) for x in (self, traced))
        return ours == theirs

    def gather_inputs(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        chosen = map(leaves.__getitem__, self.inputs)
        return [leaf if isinstance(leaf, torch.Tensor) else as_tensor(leaf) for leaf in chosen]

    def blank_outputs(self, device: torch.device) -> list[torch.Tensor]:
        return [
            torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
            for shape, dtype in self.outputs
        ]

    def save(self, folder: Path) -> None:
        premises = vars(self.premises) | {"reads": self.premises.reads.as_json()}
        facts = vars(self) | {"premises": premises, "constants": None}
        (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")
        tensors = {name: constant.tensor for name, constant in self.constants.items()}
        (folder / _CONSTANTS).write_bytes(safetensors.torch.save(tensors))

    @classmethod
    def load(cls, folder: Path) -> Capture:
        facts = json.loads((folder / _FACTS).read_bytes())
        tensors = safetensors.torch.load((folder / _CONSTANTS).read_bytes())
        reads = Reads.from_json(facts["premises"]["reads"])
        facts["premises"] = Premises(**facts["premises"] | {"reads": reads})
        facts["placements"] = [Placement(*each) for each in facts["placements"]]
        facts["opening"] = facts["opening"] and Opening(*facts["opening"])
        facts["constants"] = {name: Tracked(name, tensor) for name, tensor in tensors.items()}
        return cls(**facts)


def sized_facts(
    memory_levels: list[int], result_sizes: list[int], placements: list[Any], **others: Any
) -> dict[str, Any]:
    places = [Placement(*each) for each in placements]
    most = dict(peak_bytes=max(memory_levels), largest_bytes=max(result_sizes, default=0))
    return dict(placements=places, **most, **others)
