"""Recording, against a model of how `torch.cuda` treats pools, streams and cuBLAS's workspaces."""

import contextlib
import itertools
import warnings
from types import SimpleNamespace

import pytest
import torch
from accel_backends.inductor.gpu import Replayed
from accel_backends.shared import cuda_graphs
from accel_backends.shared.cuda_graphs import Recorder


class Cuda:
    """A stream's workspace belongs to the pool of the graph that first needed it."""

    def __init__(self):
        self.current, self.recording, self.pools = "default", None, itertools.count()
        self.workspaces, self.users, self.replays = {}, [], 0
        self.cached = set()  # Pools that keep their memory though no graph uses them.

    @contextlib.contextmanager
    def stream(self, stream):
        earlier, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = earlier

    def multiply(self):
        owner = self.recording.pool() if self.recording else "ordinary memory"
        owner = self.workspaces.setdefault(self.current, owner)
        if self.recording:
            self.recording.workspace = owner


class Graph:
    workspace = None

    def __init__(self, cuda):
        self.cuda = cuda

    def pool(self):
        return self._pool

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        assert pool is None or pool in cuda.users, "PyTorch cannot revive a pool"
        self._pool, self._stream = next(cuda.pools) if pool is None else pool, cuda.current
        assert not cuda.cached, "a recording cannot free memory, so it may run out"
        cuda.users.append(self._pool)
        cuda.recording = self

    def capture_end(self):
        self.cuda.recording = None

    def replay(self):
        assert self.workspace in (None, self._pool), "its workspace may have been freed"
        self.cuda.replays += 1

    def __del__(self):
        self.cuda.workspaces.pop(self._stream, None)
        self.cuda.users.remove(self._pool)
        self.cuda.cached |= {self._pool} - {*self.cuda.users}


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    stand_in = SimpleNamespace(
        CUDAGraph=lambda: Graph(cuda),
        stream=cuda.stream,
        current_stream=lambda: cuda.current,
        device=contextlib.nullcontext,
        synchronize=lambda: None,
        empty_cache=cuda.cached.clear,
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=lambda mode: None,
    )
    for name, value in vars(stand_in).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(cuda_graphs, "_new_stream", lambda device: object())
    yield cuda
    cuda_graphs._idle_streams.clear()


def test_dropping_a_graph_leaves_the_others_their_workspace(cuda):
    first, second = Recorder(torch.device("cuda", 1)), Recorder(torch.device("cuda", 1))
    cuda.multiply()
    first.record(cuda.multiply)()
    graphs = [each.record(cuda.multiply) for each in (first, second, first, second)]
    del graphs[0], first
    graphs.append(second.record(cuda.multiply))
    graphs.append(Recorder(torch.device("cuda", 1)).record(cuda.multiply))
    for graph in graphs:
        graph()
    assert cuda.replays == 6 and cuda.current == "default"


@pytest.mark.parametrize(("trouble", "replays"), [(None, 2), ("waits", 0), ("fails", 0)])
def test_inductor_replays_only_what_can_be_recorded(cuda, trouble, replays):
    def run(values, inputs):
        if trouble == "waits":
            assert not cuda.recording
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if trouble == "fails" and cuda.recording:
            raise RuntimeError("operation not permitted when stream is capturing")
        return [inputs[0] * values[0]]

    replayed, values = Replayed(run, Recorder(torch.device("cuda", 0))), [torch.tensor(2.0)]
    with warnings.catch_warnings(action="ignore"):
        assert [replayed(values, [torch.tensor(3.0)])[0] for _ in range(3)] == [6] * 3
    assert cuda.replays == replays and cuda.current == "default"
