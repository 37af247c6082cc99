"""The generation of GPUs that a build is for, and the machines that can run or measure it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import tvm

from accel.errors import AccelError

from ..target import describe, tvm_target
from .runtime import driver

# The first with asynchronous copies and TF32, which the templates use.
OLDEST = 80


@dataclass(frozen=True)
class Gpu:
    """A compute capability, as in 86 for 8.6. Its builds also run on every later one."""

    capability: int
    ordinal: int  # Which of this machine's GPUs runs the builds.
    any_later: bool  # Whether the target is a bare "cuda", which names no generation.

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def records_name(self) -> str:
        """A bare "cuda" may be tuned on any GPU, so its records are not one generation's."""
        return "cuda-any" if self.any_later else f"cuda-{self.name}"

    @property
    def target(self) -> tvm.target.Target:
        return tvm.target.Target({"kind": "cuda", "arch": self.name})

    def missing(self) -> str | None:
        wanted = f"an NVIDIA GPU of compute capability {self.capability / 10} or later"
        try:
            present = driver.capability(self.ordinal)
        except driver.DriverError as error:
            return f"{wanted} ({error})"
        return f"{wanted} (this one has {present / 10})" if present < self.capability else None

    def refusal(self, address: str, model: str) -> str | None:
        if not model:
            return (
                f"TVM finds no NVIDIA GPU on the {address} machine. Check its driver, and that "
                "CUDA's libcudart.so.13 is on its library path."
            )
        found = int(model.removeprefix("sm_"))
        if found == self.capability or (self.any_later and found > self.capability):
            return None
        return (
            f"The {address} machine has an {model}, which cannot measure for an {self.name}. "
            f'Pass target="cuda -arch={model}", or use other workers.'
        )


def gpu_for(target: str | Mapping[str, Any] | None, device: torch.device) -> Gpu:
    """A bare "cuda" means the same on every machine, so that its builds can be copied."""
    ordinal = (device.index or 0) if device.type == "cuda" else 0
    if target is None:
        capability = driver.capability(ordinal)
    else:
        description = {"arch": f"sm_{OLDEST}"} | describe(target)
        # A letter, as in sm_90a, would tie the PTX to one generation.
        if not (match := re.fullmatch(r"sm_(\d{2,3})[af]?", str(description["arch"]))):
            raise AccelError(
                f"Unknown architecture {description['arch']!r} in target {target!r}. Name a "
                'compute capability, as in "cuda -arch=sm_86".'
            )
        tvm_target(description, target)
        capability = int(match[1])
    if capability < OLDEST:
        raise AccelError(
            f"The tvm backend's GPU kernels need compute capability {OLDEST / 10} or later (RTX "
            f"30, A100), and {target or device} has {capability / 10}. Choose another backend."
        )
    return Gpu(capability, ordinal, target is not None and "arch" not in describe(target))
