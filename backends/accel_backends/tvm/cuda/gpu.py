"""From the user's `target` to a generation of NVIDIA GPUs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from accel.errors import AccelError

from ..target import describe, tvm_target
from .runtime import driver

# The first with asynchronous copies and TF32, which the templates use.
OLDEST = 80


@dataclass(frozen=True)
class Gpu:
    """A compute capability, as in 86 for 8.6. Its builds also run on every later one."""

    capability: int

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    def missing(self, ordinal: int) -> str | None:
        """What this machine lacks to run the builds on its GPU of that number."""
        wanted = f"an NVIDIA GPU of compute capability {self.capability / 10} or later"
        try:
            present = driver.capability(ordinal)
        except driver.DriverError as error:
            return f"{wanted} ({error})"
        return f"{wanted} (this one has {present / 10})" if present < self.capability else None


def records_name(gpu: Gpu, any_later: bool) -> str:
    """A bare "cuda" may be tuned on any GPU, so its records must not pass for one generation's."""
    return "cuda-any" if any_later else f"cuda-{gpu.name}"


def gpu_for(target: str | Mapping[str, Any] | None, device: torch.device) -> Gpu:
    """A bare "cuda" means the same on every machine, so that its builds can be copied."""
    if target is None:
        capability = driver.capability(device.index or 0)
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
    return Gpu(capability)
