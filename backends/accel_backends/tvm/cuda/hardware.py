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
from .kernels.launch import AMPERE
from .runtime import driver

# The T4's generation, and the oldest that CUDA 13 builds for.
OLDEST = 75
# TVM's tags do not say how many multiprocessors a GPU has.
_MULTIPROCESSORS = {
    **{"nvidia-a100": 108, "nvidia-a40": 84, "nvidia-a30": 56, "nvidia-a10": 72},
    **{"nvidia-a10g": 80, "nvidia-a16": 10, "nvidia-a2": 10, "rtx-a6000": 84},
    **{"geforce-rtx-3060": 28, "geforce-rtx-3070-ti": 48, "geforce-rtx-3080": 68},
    **{"geforce-rtx-3080-ti": 80, "geforce-rtx-3090": 82, "geforce-rtx-3090-ti": 84},
    **{"geforce-rtx-4090": 128, "geforce-rtx-5060-ti": 36},
}
# For any other, those of its generation's T4, A100, RTX 3070, Orin, L4 or H100.
_BY_GENERATION = {75: 40, 80: 108, 86: 46, 87: 16, 89: 58, 90: 132}


@dataclass(frozen=True)
class Gpu:
    """A compute capability, as in 86 for 8.6. Its builds also run on every later one."""

    capability: int
    multiprocessors: int
    ordinal: int  # Which of this machine's GPUs runs the builds.
    any_later: bool  # Whether the target is a bare "cuda", which names no generation.

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_products(self) -> bool:
        """Whether it can run ours. If not, PyTorch's take their place."""
        return self.capability >= AMPERE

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
        capability, count = driver.capability(ordinal), driver.multiprocessors(ordinal)
    else:
        description = {"arch": f"sm_{AMPERE}"} | describe(target)
        given: Any = description.pop("multiprocessors", None)
        # A letter, as in sm_90a, would tie the PTX to one generation.
        if not (match := re.fullmatch(r"sm_(\d{2,3})[af]?", str(description["arch"]))):
            raise AccelError(
                f"Unknown architecture {description['arch']!r} in target {target!r}. Name a "
                'compute capability, as in "cuda -arch=sm_86".'
            )
        tvm_target(description, target)
        capability = int(match[1])
        usual = _BY_GENERATION.get(capability, _BY_GENERATION[90])
        count = _MULTIPROCESSORS.get(str(target).removeprefix("nvidia/"), usual)
        count = count if given is None else given
        if type(count) is not int or count < 1:
            raise AccelError(
                f"Target {target!r} needs a positive whole number of multiprocessors, as in "
                '"cuda -arch=sm_89 -multiprocessors=128".'
            )
    if capability < OLDEST:
        raise AccelError(
            f"The tvm backend's GPU kernels need compute capability {OLDEST / 10} or later (T4, "
            f"RTX 20), and {target or device} has {capability / 10}. Choose another backend."
        )
    return Gpu(capability, count, ordinal, target is not None and "arch" not in describe(target))
