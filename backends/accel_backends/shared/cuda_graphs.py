"""Records PyTorch's CUDA graphs so that any one of them can be dropped while the others live on.

cuBLAS has a workspace for each stream, whose address a graph keeps. Recent PyTorch frees that
workspace with any graph that was recorded on the stream (pytorch#193402). So a recorder has a
stream of its own, on which nothing runs outside a recording. The workspace then comes from the
memory pool that its graphs share, and that pool lasts as long as any of them.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

_NON_BLOCKING = 1
# PyTorch allows one recording at a time.
_recording = threading.RLock()
# By device. A stream is never destroyed, since older PyTorch keeps its workspace for good.
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Graph:
    def __init__(self, recorder: Recorder) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self._recorder = recorder  # So that its stream does not pass to another.

    def __call__(self) -> None:
        self.graph.replay()


class Recorder:
    """Its graphs share their temporary memory, so they must take turns.

    What one leaves in that memory holds only until another is replayed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._graphs = device, weakref.WeakSet[Graph]()
        self._stream: torch.cuda.Stream | None = None
        self._last_stream: torch.cuda.Stream | None = None
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Work that is queued within this follows the last turn's, even on another stream."""
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            yield

    def record(self, run: Callable[[], object]) -> Graph:
        """`run` must have run before, since libraries set themselves up on a first call."""
        with _recording, torch.cuda.device(self._device), _without_collection():
            torch.cuda.synchronize()
            # A recording can neither use nor free cached memory, such as that of dropped graphs.
            torch.cuda.empty_cache()
            graph, other = Graph(self), next(iter(self._graphs), None)
            pool = other.graph.pool() if other else None
            with torch.cuda.stream(self._own_stream()):
                graph.graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.graph.capture_end()
            self._graphs.add(graph)
            return graph

    def _own_stream(self) -> torch.cuda.Stream:
        if self._stream is None:
            idle = _idle_streams[self._device]
            self._stream = idle.pop() if idle else _new_stream(self._device)
            weakref.finalize(self, idle.append, self._stream)
        return self._stream


def address_of(tensor: torch.Tensor) -> int:
    """`data_ptr` counts as a write, after which the guard would hash the weight again."""
    return torch._C._data_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize  # type: ignore[attr-defined]


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream` hands out the same 32 in turn, so it serves only without the driver."""
    handle = ctypes.c_void_p()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device) if handle else torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying a graph in the middle of a recording would spoil the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
