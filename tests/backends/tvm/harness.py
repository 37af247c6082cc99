"""Drives the backend through the protocol alone, so these tests do not depend on accel's core."""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accel_backends.tvm import TvmBackend
from accel_backends.tvm.cpu.runtime.program import Program
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from accel.capture.graphs import assemble
from accel.capture.recorder import Recorder
from accel.protocol import Graph, InexactError, Precision, Settings

NO_TEMPLATES = "llvm -mcpu=x86-64"
# Relative L2 against eager fp32, for one layer. Eager bf16 is near 3e-3.
TOLERANCE = {"fp32": 1e-5, "auto": 2e-3, "mixed": 4e-2, "int8": 4e-2}


class Lambda(nn.Module):
    """`function(*parts, *inputs)`, where the parts are modules or weights."""

    def __init__(self, function: Callable[..., Any], *parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.function, self.count = function, len(parts)
        for i, part in enumerate(parts):
            if isinstance(part, nn.Module):
                self.add_module(f"part{i}", part)
            else:
                self.register_buffer(f"part{i}", part)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*(getattr(self, f"part{i}") for i in range(self.count)), *inputs)


def side_by_side(layers: Sequence[nn.Module]) -> Lambda:
    """Many sizes in one graph, since capturing costs more than running."""
    count = len(layers)
    return Lambda(lambda *a: [f(x) for f, x in zip(a[:count], a[count:], strict=True)], *layers)


@dataclass
class StoredWeight:
    tensor: Tensor
    version: int = 0
    reads: int = 0

    def read(self) -> Tensor:
        self.reads += 1
        return self.tensor


@dataclass
class BuildContext:
    captured: Graph
    store: Path
    made: list[object] = field(default_factory=list)

    exported = None

    def graph(self) -> Graph:
        return self.captured

    def cached(self, kind: str, key: object, make: Callable[[Path], None]) -> Path:
        folder = self.store / f"{kind}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()}"
        if not folder.exists():
            staged = Path(tempfile.mkdtemp(dir=self.store))
            make(staged)
            staged.rename(folder)
            self.made.append(key)
        return folder

    def progress(self, items: Sequence[Any], description: str) -> Iterable[Any]:
        return items


@dataclass
class Built:
    """Layers move as they ask. `doubted` says whether the last call asked for a check instead."""

    executable: Any
    weights: dict[str, StoredWeight]
    context: BuildContext
    folder: Path
    moved: dict[str, str] = field(default_factory=dict)
    doubted: bool = False

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self.doubted = False
        try:
            return self.executable(self.weights, inputs)
        except InexactError as inexact:
            if not inexact.moves:
                self.doubted = True
                return inexact.outputs
            self.move(self.moved | inexact.moves)
        return self(*inputs)

    def unmoved(self, *inputs: Tensor) -> list[Tensor]:
        """What the kernels give as they are, whatever the bound makes of it."""
        try:
            return self.executable(self.weights, inputs)
        except InexactError as inexact:
            return inexact.outputs

    def move(self, forms: dict[str, str]) -> None:
        self.moved = forms
        self.executable.move(self.context, forms)

    @property
    def program(self) -> Program:
        return getattr(self.executable, "program", self.executable)

    @property
    def steps(self) -> list[str]:
        """Each step's kernel family, such as "Gemm", or else its library operator."""
        return [
            step.attrs["symbol"].partition("_")[0]
            if step.op == "kernel"
            else step.attrs.get("op", step.op)
            for step in self.program.plan.steps
        ]

    @property
    def packings(self) -> list[dict[str, Any]]:
        recipes = (buffer.recipe for buffer in self.program.plan.buffers)
        return [step.attrs for recipe in recipes for step in recipe if step.op == "pack"]


def capture(module: nn.Module, inputs: Sequence[Tensor]) -> tuple[Graph, dict[str, StoredWeight]]:
    values = dict((*module.eval().named_parameters(), *module.named_buffers()))
    recorder = Recorder()
    weights = {name: recorder.add_input(value) for name, value in values.items()}
    fakes = tuple(recorder.add_input(each, each.stride()) for each in inputs)
    with torch.no_grad(), recorder.recording():
        results = tree_leaves(torch.func.functional_call(module, weights, fakes))
    recorder.finish(results)
    placeholders = recorder.graph.find_nodes(op="placeholder")
    names = dict(zip(placeholders, values, strict=False))
    for node, constant in recorder.constants.items():
        names[node], values[node.name] = node.name, constant
    graph = assemble(list(recorder.graph.nodes), names)
    return graph, {name: StoredWeight(values[name]) for name in graph.weights}


def compiler_for(precision: Precision = "auto", target: Any = None, **options: Any) -> Any:
    return TvmBackend().compiler(Settings(target, torch.device("cpu"), precision, options))


def error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.double(), expected.double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-300))


def eager(module: nn.Module, *inputs: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return tree_leaves(module(*inputs))


@dataclass
class Harness:
    store: Path

    def build(
        self,
        module: nn.Module,
        *inputs: Tensor,
        precision: Precision = "fp32",
        target: Any = None,
        compiler: Any = None,
    ) -> Built:
        compiler = compiler or compiler_for(precision, target)
        graph, weights = capture(module, inputs)
        context, folder = BuildContext(graph, self.store), Path(tempfile.mkdtemp(dir=self.store))
        compiler.build(context, folder)
        return Built(compiler.load(context, folder), weights, context, folder)

    def check(
        self, module: nn.Module, *inputs: Tensor, precision: Precision = "fp32", **settings: Any
    ) -> Built:
        """Build, and hold the results to eager's values, dtypes and shapes, with no move."""
        built = self.build(module, *inputs, precision=precision, **settings)
        for actual, expected in zip(built(*inputs), eager(module, *inputs), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert error(actual, expected) <= TOLERANCE[precision]
        assert not built.moved and not built.doubted
        return built
