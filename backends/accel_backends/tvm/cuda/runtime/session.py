"""What one component's builds share on a GPU: weights, the arena, and which kernels are faster."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass

import torch

from ...runtime.layout import dense_strides
from ...runtime.plan import Buffer
from ...runtime.weights import Prepared, PreparedWeights
from .bare_device import BareDevice
from .device import Call, Device, Memory, Place
from .torch_device import TorchDevice

_REPEATS, _ROUNDS = 4, 3


def open_device(ordinal: int) -> Device:
    return TorchDevice(ordinal) if torch.cuda.is_available() else BareDevice(ordinal)


class OnDevice(Prepared):
    def __init__(self, device: Device, buffer: Buffer) -> None:
        self._device = device
        super().__init__(buffer)

    @property
    def _compute(self) -> torch.device:
        return self._device.compute

    def _allocate(self, size: int) -> Memory:
        return self._device.allocate(size)

    def _store(self, value: torch.Tensor) -> None:
        assert self.memory is not None
        place = Place(self.memory, 0, self._dtype, value.shape, dense_strides(value.shape))
        self._device.write(place, value)


@dataclass
class Session:
    device: Device
    home: torch.device  # The component's device, to which results go.
    cuda_graphs: bool = True
    library_kernels: bool = True

    def __post_init__(self) -> None:
        self.library_kernels &= self.device.shares_memory
        self.weights = PreparedWeights(functools.partial(OnDevice, self.device))
        self.arena: Memory | None = None
        # How many arenas there have been. A graph holds only for the one that it was recorded on.
        self.arenas, self._arena_bytes = 0, -1
        self._library_is_faster: dict[str, bool] = {}

    def reserve(self, size: int) -> None:
        """Builds take turns, so the largest arena serves them all."""
        if size > self._arena_bytes:
            self.device.synchronize()
            self.arena, self._arena_bytes = None, -1
            self.arenas += 1
            self.arena, self._arena_bytes = self.device.allocate(size), size

    def library_wins(self, key: str, ours: Call, theirs: Call) -> bool:
        if key not in self._library_is_faster:
            try:
                theirs()
                their_seconds = self._seconds(theirs)
            except RuntimeError:  # The library has no kernel for this, or no memory for one.
                self._library_is_faster[key] = False
            else:
                self._library_is_faster[key] = their_seconds < self._seconds(ours)
        return self._library_is_faster[key]

    def _seconds(self, call: Call) -> float:
        """Timed as it will be run, which in a graph is without Python's overhead."""

        def repeat() -> None:
            for _ in range(_REPEATS):
                call()

        run, times = self.device.record([repeat])[0] if self.cuda_graphs else repeat, []
        for _ in range(_ROUNDS):
            self.device.synchronize()
            start = time.perf_counter()
            run()
            self.device.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)
