"""The tvm backend as a bundle has it: the real runtime, with builds in place of the compiler.

TVM's compiler alone is larger than a bundle may be. Another PyTorch may trace a call to another
graph, so a build is found by the call's weights, inputs and results.
"""

from __future__ import annotations

import shutil
from pathlib import Path

import torch
from accel_backends.tvm.cuda.runtime.loader import Loader

from accel.errors import UnsupportedError
from accel.protocol import Availability, Context, Graph, Settings
from accel.store import digest

ROOT = Path(__file__).parents[2]
BUILDS, TILES, DRIVER = "builds", "tiles", "driver"


def name_of(graph: Graph, precision: str) -> str:
    nodes = graph.module.graph
    ends = [*nodes.find_nodes(op="placeholder"), *nodes.output_node().all_input_nodes]
    kinds = [repr((tuple(x.meta["val"].shape), x.meta["val"].dtype)) for x in ends]
    count = len(graph.weights)
    return digest([precision, dict(zip(graph.weights, kinds, strict=False)), kinds[count:]])


class PrebuiltCompiler:
    missing_hardware = None

    def __init__(self, settings: Settings) -> None:
        self._precision, self.key = settings.precision, ["prebuilt", settings.precision]
        self.load = Loader(settings, settings.device.index or 0).load

    def build(self, context: Context, folder: Path) -> None:
        built = ROOT / BUILDS / name_of(context.graph(), self._precision)
        if not built.exists():
            raise UnsupportedError(f"the bundle has no {self._precision} build for this call")
        shutil.copytree(built, folder, dirs_exist_ok=True)


class PrebuiltBackend:
    def availability(self) -> Availability:
        return Availability(True)

    def rank(self, device: torch.device) -> int | None:
        return 10 if device.type == "cuda" else None

    def compiler(self, settings: Settings) -> PrebuiltCompiler:
        return PrebuiltCompiler(settings)
