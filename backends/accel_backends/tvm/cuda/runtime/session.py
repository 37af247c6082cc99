"""What one component's builds share on a GPU: their weights, and their working memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from ...runtime.weights import PreparedWeights
from .bare_device import BareDevice
from .device import COUNTERS, Device, Memory, Place
from .torch_device import TorchDevice
from .weights import OnDevice


def open_device(ordinal: int) -> Device:
    return TorchDevice(ordinal) if torch.cuda.is_available() else BareDevice(ordinal)


class Workspace:
    """A component's builds and regions take turns, so the largest arena serves them all."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.arena: Memory | None = None
        self.scratch: Memory | None = None
        # How often the two have moved. A graph holds only for those that it was recorded on.
        self.moves, self._sizes = 0, (-1, -1)

    def reserve(self, arena_bytes: int, scratch_bytes: int) -> None:
        sizes = max(arena_bytes, self._sizes[0]), max(scratch_bytes, 4 * COUNTERS, self._sizes[1])
        if sizes != self._sizes:
            self.device.synchronize()
            self.arena, self.scratch, self._sizes = None, None, (-1, -1)
            self.moves += 1
            self.arena, self.scratch = map(self.device.allocate, sizes)
            zeros = torch.zeros(COUNTERS, dtype=torch.int32, device=self.device.compute)
            self.device.write(Place(self.scratch, 0, zeros.dtype, zeros.shape, (1,)), zeros)
            self._sizes = sizes


@dataclass
class Session:
    workspace: Workspace
    home: torch.device  # The component's device, to which results go.
    cuda_graphs: bool = True
    library_kernels: bool = True

    def __post_init__(self) -> None:
        self.device = self.workspace.device
        self.library_kernels &= self.device.shares_memory
        self.weights = PreparedWeights(functools.partial(OnDevice, self.device))
