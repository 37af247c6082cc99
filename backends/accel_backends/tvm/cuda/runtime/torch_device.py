"""A GPU that PyTorch uses too. We take its allocator, its current stream and its graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from . import driver
from .device import ALIGNMENT, Call, Place


class TorchDevice:
    shares_memory = True

    def __init__(self, ordinal: int) -> None:
        self.context = driver.context(ordinal)
        self.compute = torch.device("cuda", ordinal)
        self._last_stream: torch.cuda.Stream | None = None
        self._recording_stream: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.device(self.compute), self.context.current():
            stream = torch.cuda.current_stream()
            # The last call may still be using the arena.
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            yield

    def stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.compute)

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        dense = tensor.to(self.compute).contiguous()
        dense = dense.clone() if dense.data_ptr() % ALIGNMENT else dense
        return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)

    def read(self, place: Place) -> torch.Tensor:
        assert isinstance(place.memory, torch.Tensor)
        return place.over(place.memory[place.at :])

    def write(self, place: Place, value: torch.Tensor) -> None:
        self.read(place).copy_(value)

    def record(self, runs: Sequence[Call]) -> list[Call]:
        stream = self._recording_stream = self._recording_stream or torch.cuda.Stream()
        # cuBLAS and cuDNN set themselves up on a stream's first use, which must not be captured.
        self.synchronize()
        with torch.cuda.stream(stream):
            for run in runs:
                run()
        self.synchronize()
        # No graph leaves a value in the pool for another, so they can share it.
        pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in runs]
        for graph, run in zip(graphs, runs, strict=True):
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                run()
        return [graph.replay for graph in graphs]
