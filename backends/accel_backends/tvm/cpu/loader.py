"""The backend's compiler for a CPU. It loads builds by itself, and imports TVM only to make one."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accel.errors import AccelError
from accel.protocol import Budget, Context, Graph, Settings, Workload

from ..build_setup import Setup, Tune
from ..graph.ir import Module
from ..host import import_tvm
from ..runtime.kept import RecentBuilds
from ..runtime.memory import ArenaCache
from ..runtime.plan import PLAN, Plan
from . import library_race
from .hardware import Processor
from .open_build import OpenProgram
from .runtime.kernels import LIBRARY, Kernels
from .runtime.movable import FUSED, MovableProgram
from .runtime.program import Program
from .runtime.stored import StoredWeights

if TYPE_CHECKING:
    from .compiler import CpuCompiler


class CpuLoader:
    takes_quantised = True

    def __init__(self, settings: Settings, tune: Tune) -> None:
        if settings.device.type != "cpu":
            raise AccelError(
                f"A CPU target needs the model on the CPU, and it is on {settings.device}. "
                'Move it with `.to("cpu")`, or choose another backend.'
            )
        self._processor = processor = Processor.of(settings.target)
        self._setup = setup = Setup(settings, processor, {"isa": processor and processor.isa.name})
        self.key, self.missing_hardware = setup.key, setup.missing_hardware
        self.keeps_within_memory, self._tune = bool(processor), tune
        self._weights = StoredWeights(settings, [setup.code_key, setup.key["source"]])
        self._recent = RecentBuilds()
        self._arenas = settings.shared.setdefault("arenas", ArenaCache())
        self._libraries: dict[tuple[str, ...], Kernels | None] = {}
        self._winners: frozenset[str] | None = None

    @functools.cached_property
    def compiler(self) -> CpuCompiler:
        import_tvm()
        from .compiler import CpuCompiler

        return CpuCompiler(self._setup, self._tune, self._processor)

    def build(self, context: Context, folder: Path) -> None:
        self.compiler.build(context, folder)

    def build_open(self, graph: Graph, folder: Path) -> None:
        self.compiler.build_open(graph, folder)

    def export(self, context: Context, file: Path) -> None:
        self.compiler.export(context, file)

    def tune(self, workloads: Sequence[Workload], budget: Budget) -> object:
        return self.compiler.tune(workloads, budget)

    def load(self, context: Context, folder: Path) -> MovableProgram:
        # It is read now, since the folder may be pruned before a layer moves.
        fused = (folder / FUSED).read_bytes() if (folder / FUSED).exists() else b""
        library = self._library_kinds(context) if fused else frozenset()
        replan = functools.partial(self._replan, fused, library)
        return MovableProgram(replan(context, {}) if library else self._program(folder), replan)

    def load_open(self, folder: Path) -> OpenProgram:
        return OpenProgram(folder, self._planned)

    def _program(self, folder: Path) -> Program:
        return self._bound(Plan.load(folder / PLAN), _kernels_in(folder))

    def _bound(self, plan: Plan, kernels: Kernels | None) -> Program:
        packers = functools.partial(_packer, self._processor and self._processor.isa)
        return Program(plan, kernels, self._weights, self._arenas, self._recent, packers)

    def _planned(self, context: Context, fused: Module, moved: Mapping[str, str]) -> Program:
        """A program whose plan is never stored. Sizes that use the same kernels share them."""
        plan, state = self.compiler.plan_size(context, fused, moved, self._library_kinds(context))
        symbols = tuple(sorted(state.launches))
        if symbols not in self._libraries:
            write = functools.partial(self.compiler.write_kernels, context, state)
            folder = context.cached("builds", [self.key, symbols], write)
            self._libraries[symbols] = _kernels_in(folder)
        return self._bound(plan, self._libraries[symbols])

    def _library_kinds(self, context: Context) -> frozenset[str]:
        def build(probe: Context, library: frozenset[str]) -> Program:
            return self._replan(self.compiler.fused(probe), library, probe, {})

        precision = self._setup.settings.precision
        if precision == "fp32" or not self._processor:
            return frozenset()
        if self._winners is None:
            key = ["library", self.key["source"], precision]
            self._winners = library_race.winners(self._processor, context, key, build)
        return self._winners

    def _replan(
        self, fused: bytes, library: frozenset[str], context: Context, moved: Mapping[str, str]
    ) -> Program:
        def make(folder: Path) -> None:
            self.compiler.rebuild(context, fused, moved, library, folder)

        key = [self.key, hashlib.sha256(fused).hexdigest(), dict(moved), sorted(library)]
        return self._program(context.cached("builds", key, make))


def _packer(*arguments: Any) -> tuple[Kernels, str]:
    import_tvm()
    from .loading import packer

    return packer(*arguments)


def _kernels_in(folder: Path) -> Kernels | None:
    return Kernels(folder / LIBRARY) if (folder / LIBRARY).exists() else None
