"""Times oneDNN's bf16 product against ours for each kind of layer, and stores the winners.

A matrix unit, such as AMX, is far faster than any vector kernel. The winners are no part of a
build: they are applied as it is loaded, so any build still serves any processor.
"""

import contextlib
import functools
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from accel import machine
from accel.protocol import Context, Graph, InexactError

from .hardware import KEPT_SECONDS, Processor

_aten = torch.ops.aten
# For each of `mixed_precision.library_kind`: an operator, the shapes of its weights and of its
# inputs, and its other arguments.
_PROBES: dict[str, tuple[Any, list[tuple[int, ...]], list[tuple[int, ...]], list[Any]]] = {
    "dense": (_aten.linear.default, [(2048, 1024)], [(1, 1024, 1024)], []),
    "3x3": (_aten.conv2d.default, [(256, 256, 3, 3)], [(1, 256, 64, 64)], [None, [1, 1], [1, 1]]),
    "window": (_aten.conv2d.default, [(256, 256, 3, 3)], [(1, 256, 64, 64)], [None, [2, 2]]),
    "attention": (_aten.scaled_dot_product_attention.default, [], [(1, 16, 1024, 64)] * 3, []),
}
# Our product is about twice as fast as fp32. Unless bf16 gains more than this, nothing is built.
PROMISING = 2.6
# The library's usual time must beat our best by this much, since it is also less exact.
GAIN = 1.1
ROUNDS = 7
_FILE = "winners.json"

Run = Callable[[], object]
# Builds a context's graph, with the library for these kinds.
Build = Callable[[Context, frozenset[str]], Callable[..., object]]
# A process measures once.
_measured: dict[str, list[str]] = {}


def winners(processor: Processor, context: Context, key: object, build: Build) -> frozenset[str]:
    """The kinds of layer that the library computes faster here."""
    if not (processor.is_here and machine.has_bf16() and torch.backends.mkldnn.is_available()):
        return frozenset()
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # ONEDNN_MAX_CPU_ISA may rule it out.
        return frozenset()
    key = [key, processor.records_name, torch.__version__, time.time() // KEPT_SECONDS]

    def measured() -> list[str]:
        if (name := json.dumps(key)) not in _measured:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                kinds = _PROBES if is_promising() else ()
                _measured[name] = [x for x in kinds if wins(*race(x, context, build))]
        return _measured[name]

    def make(folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(measured()))

    with contextlib.suppress(OSError):  # The work folder may be read-only.
        return frozenset(json.loads((context.cached("loops", key, make) / _FILE).read_text()))
    return frozenset(measured())


def wins(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Other work on the machine would have to slow every run of ours, and few of the library's."""
    return statistics.median(theirs) * GAIN < min(ours)


def is_promising() -> bool:
    """Takes a few hundredths of a second."""

    def product(dtype: torch.dtype) -> Run:
        x, weight = (_values((n, 1024)).to(dtype) for n in (96 * torch.get_num_threads(), 1024))
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        return functools.partial(
            torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""
        )

    wide, narrow = _in_turns([product(torch.float32), product(torch.bfloat16)])
    return min(narrow) * PROMISING < min(wide)


def race(kind: str, context: Context, build: Build) -> list[list[float]]:
    """The times of our build of one such layer, and of the library's."""
    operator, weight_shapes, input_shapes, others = _PROBES[kind]
    weights = {f"({kind})": _Weight(_values(shape)) for shape in weight_shapes}
    inputs = [_values(shape) for shape in input_shapes]
    graph = fx.Graph()
    nodes = [graph.placeholder(f"x{at}") for at in range(len(weights) + len(inputs))]
    args = *nodes[len(weights) :], *nodes[: len(weights)], *others
    graph.output((result := graph.call_function(operator, args),))
    with torch._subclasses.FakeTensorMode():
        for node, shape in zip(nodes, weight_shapes + input_shapes, strict=True):
            node.meta["val"] = torch.empty(shape, dtype=torch.float32, device="cpu")
        result.meta["val"] = operator(*fx.map_arg(args, lambda node: node.meta["val"]))
    probe: Any = _Probe(Graph(fx.GraphModule({}, graph), tuple(weights)), context)
    programs = [build(probe, kinds) for kinds in (frozenset(), frozenset({kind}))]
    return _in_turns([functools.partial(_run, each, weights, inputs) for each in programs])


def _run(program: Callable[..., object], weights: Mapping[str, Any], inputs: Any) -> None:
    for tensor in inputs:  # A build may keep what it made of an input that has not changed.
        tensor.view(-1)[0] += 1e-3
    with contextlib.suppress(InexactError):
        program(weights, inputs)


def _in_turns(runs: Sequence[Run]) -> list[list[float]]:
    """Each one's times, after a first run that packs and is not counted."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + ROUNDS):
        for run, own in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    return [own[1:] for own in times]


def _values(shape: tuple[int, ...]) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 0.5


@dataclass(frozen=True)
class _Weight:
    tensor: torch.Tensor
    version = 0

    def read(self) -> torch.Tensor:
        return self.tensor


@dataclass(frozen=True)
class _Probe:
    """Another call's context, with a graph of its own."""

    _graph: Graph
    _context: Context
    exported = None

    def graph(self) -> Graph:
        return self._graph

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
