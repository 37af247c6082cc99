"""What tracing a call finds besides its graph. It is stored, so that a warm start never traces."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from accel.capture.numbers import Condition, as_tensor
from accel.capture.structure import unflatten

_FACTS, _CONSTANTS = "capture.json", "constants.safetensors"


@dataclass(frozen=True)
class Constant:
    """A tensor that the traced code made or closed over. Its name is a hash of its values."""

    version: str
    tensor: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.tensor


@dataclass(frozen=True, eq=False)
class Capture:
    fingerprint: str
    peak_bytes: int  # About what eager needs besides the weights and the inputs.
    inputs: list[int]  # Positions among the call's leaves.
    conditions: list[Condition]
    outcomes: list[str]
    structure: Any
    outputs: list[tuple[list[int], str]]  # Shapes and dtypes.
    constants: dict[str, Constant]

    def outcomes_for(self, leaves: Sequence[Any]) -> list[str]:
        return [condition.outcome(leaves) for condition in self.conditions]

    def gather_inputs(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        chosen = map(leaves.__getitem__, self.inputs)
        return [leaf if isinstance(leaf, torch.Tensor) else as_tensor(leaf) for leaf in chosen]

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        return unflatten(self.structure, iter(outputs))

    def blank_outputs(self, device: torch.device) -> list[torch.Tensor]:
        return [
            torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
            for shape, dtype in self.outputs
        ]

    def save(self, folder: Path) -> None:
        facts = {name: value for name, value in vars(self).items() if name != "constants"}
        (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")
        tensors = {name: constant.tensor for name, constant in self.constants.items()}
        (folder / _CONSTANTS).write_bytes(safetensors.torch.save(tensors))

    @classmethod
    def load(cls, folder: Path) -> Capture:
        facts = json.loads((folder / _FACTS).read_bytes())
        tensors = safetensors.torch.load((folder / _CONSTANTS).read_bytes())
        constants = {name: Constant(name, tensor) for name, tensor in tensors.items()}
        conditions = [Condition(*condition) for condition in facts["conditions"]]
        return cls(**facts | {"constants": constants, "conditions": conditions})
