"""What only a GPU needs: Triton's cache, convolutions without TF32, and CUDA graphs."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ..shared.cuda_graphs import Graph, Recorder, address_of
from ..shared.layers import layers
from ..shared.nodes import CONV, DECONV, aten, opaque, replace
from ..shared.program import Run

_PLACEHOLDER = "<cache>"


@contextlib.contextmanager
def unpacked(archive: Path, beside: Path) -> Iterator[Path]:
    """A private folder with what `pack` saved, if anything: Triton's binaries and tuning."""
    with tempfile.TemporaryDirectory(dir=beside) as name:
        if archive.exists():
            shutil.unpack_archive(archive, name)
            _relocate(Path(name), _PLACEHOLDER, name)
        yield Path(name)


def pack(cache: Path, archive: Path) -> None:
    _relocate(cache, str(cache), _PLACEHOLDER)
    shutil.make_archive(str(archive.with_suffix("")), "zip", cache)


def _relocate(cache: Path, old: str, new: str) -> None:
    """Triton lists each kernel's files by their absolute paths."""
    for index in cache.rglob("__grp__*.json"):
        index.write_text(index.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def without_tf32(graph: fx.Graph) -> None:
    """cuDNN rounds fp32 to 10 bits by default. Only `_convolution` can turn it off per call."""
    for layer in layers(graph, CONV, DECONV):
        form = layer.form
        sizes = form["stride"], form["padding"], form["dilation"]
        kind = layer.node.target is DECONV, form.get("output_padding", [0, 0]), form["groups"]
        switches = False, False, True, False  # benchmark, deterministic, cuDNN, TF32
        operands = layer.x, layer.weight, layer.bias, *sizes, *kind, *switches
        replace(layer.node, opaque(layer.node, layer.value, aten._convolution.default, *operands))


class Replayed:
    """Runs a program as a CUDA graph, which is recorded again whenever a weight has moved."""

    def __init__(self, run: Run, recorder: Recorder) -> None:
        self._run, self._recorder = run, recorder
        self._graph: Graph | None = None
        self._can_record = True
        self._addresses: list[int] = []
        self._inputs: list[torch.Tensor] = []
        self._results: list[torch.Tensor] = []

    def __call__(self, values: Sequence[Any], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not self._can_record:
            return self._run(values, inputs)
        addresses = [address_of(tensor) for tensor in tree_leaves(values)]
        with self._recorder.turn(), torch.inference_mode(False), torch.no_grad():
            if self._graph is None or addresses != self._addresses:
                self._graph, self._inputs, self._results = None, [], []
                results, waited = _watched(lambda: self._run(values, inputs))
                self._can_record = not waited
                if self._can_record:
                    self._record(values, inputs)
                    self._addresses = addresses
                return results
            for kept, given in zip(self._inputs, inputs, strict=True):
                kept.copy_(given)
            self._graph()
            return [result.clone() for result in self._results]

    def _record(self, values: Sequence[Any], inputs: Sequence[torch.Tensor]) -> None:
        def run() -> None:
            self._results = self._run(values, self._inputs)

        self._inputs = [tensor.clone() for tensor in inputs]
        try:
            self._graph = self._recorder.record(run)
        except RuntimeError:  # There is no memory for it, or it has an operator that no graph may.
            self._can_record, self._inputs, self._results = False, [], []


def _watched(run: Callable[[], list[torch.Tensor]]) -> tuple[list[torch.Tensor], bool]:
    """Also return whether it waited for the GPU, which would spoil a recording."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            results = run()
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
    return results, any("called a synchronizing CUDA" in str(each.message) for each in caught)
