"""Builds one component for an x86 processor."""

import functools
import hashlib
import shutil
import tempfile
import threading
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accel.errors import AccelError
from accel.protocol import Context, Settings

from ..compiler import Tune, TvmCompiler
from ..graph.ir import Module
from ..graph.passes import plan_memory
from ..graph.state import BuildState
from ..runtime.kept import RecentBuilds
from ..runtime.memory import ArenaCache
from ..runtime.plan import PLAN, Plan
from ..tir import objects
from . import codegen, dispatcher, library_race, loading, loops, open_build
from .hardware import Processor
from .kernels.generated import Generated
from .kernels.launch import Launch
from .passes import choose_kernels, lower_copies, mixed_precision, watch
from .runtime.kernels import Kernels
from .runtime.movable import MovableProgram
from .runtime.program import Program
from .runtime.stored import StoredWeights
from .state import CpuState

LIBRARY, OBJECT = "kernels" + objects.SUFFIX, "kernel.o"
# The module before `passes`, which run on it again when a layer moves to a more exact form.
FUSED = "fused.json.zlib"


class CpuCompiler(TvmCompiler):
    takes_quantised = True
    passes = (
        ("mixed_precision", mixed_precision.run),
        ("watch", watch.run),
        ("choose_kernels", choose_kernels.run),
    )

    def __init__(self, settings: Settings, tune: Tune) -> None:
        if settings.device.type != "cpu":
            raise AccelError(
                f"A CPU target needs the model on the CPU, and it is on {settings.device}. "
                'Move it with `.to("cpu")`, or choose another backend.'
            )
        processor = Processor.of(settings.target)
        self.isa = processor.isa if processor else None
        self.keeps_within_memory = bool(processor)
        super().__init__(settings, tune, processor, {"isa": self.isa and self.isa.name})
        self._weights = StoredWeights(settings, [self._code_key, self.key["source"]])
        self._recent = RecentBuilds()
        self._arenas = settings.shared.setdefault("arenas", ArenaCache())
        self._undecided = processor if settings.precision != "fp32" else None
        self._libraries: dict[tuple[str, ...], Kernels | None] = {}
        self._deciding = threading.Lock()
        self._winners: frozenset[str] | None = None

    def choose_loop(self, context: Context) -> None:
        """Call this before making kernels. Loading a build does not need it."""
        with self._deciding:
            if self._undecided:
                self.isa = loops.choose(self._undecided, context, self._code_key)
                self._code_key = self._code_key | {"paired_rows": self.isa.paired_rows}
                self._undecided = None

    def build(self, context: Context, folder: Path) -> None:
        self.choose_loop(context)
        super().build(context, folder)

    def load(self, context: Context, folder: Path) -> MovableProgram:
        # It is read now, since the folder may be pruned before a layer moves.
        fused = (folder / FUSED).read_bytes() if (folder / FUSED).exists() else b""
        library = self._library_kinds(context) if fused else frozenset()
        replan = functools.partial(self._replan, fused, library)
        return MovableProgram(replan(context, {}) if library else self._program(folder), replan)

    def load_open(self, folder: Path) -> open_build.OpenProgram:
        return open_build.OpenProgram(folder, self._planned)

    def state(self, **fields: Any) -> BuildState:
        if not self.isa:
            return super().state(**fields)
        return CpuState(self.settings.precision, isa=self.isa, **fields)

    def _plan(self, module: Module, state: BuildState) -> Plan:
        if not isinstance(state, CpuState):
            return plan_memory.run(module, spares_work=True)
        lower_copy = functools.partial(lower_copies.lowered, state)
        return plan_memory.run(module, lower_copy=lower_copy, spares_work=True)

    def _compile(self, launch: Launch, folder: Path) -> None:
        assert self.isa
        # LLVM ends the process when a write fails, so it must not meet a full work folder.
        with tempfile.TemporaryDirectory() as staging:
            codegen.compile_kernel(launch, self.isa, staged := Path(staging, OBJECT))
            shutil.copy(staged, folder)

    def _link(self, kernels: Sequence[tuple[Launch, Path]], folder: Path) -> None:
        if kernels:
            templates = [x for x, _ in kernels if not isinstance(x.kernel, Generated)]
            with tempfile.TemporaryDirectory() as staging:
                entry = dispatcher.write(templates, Path(staging, OBJECT))
                objects.archive(
                    [*(built / OBJECT for _, built in kernels), entry], folder / LIBRARY
                )

    def _write(self, context: Context, fused: Module, state: Any, folder: Path) -> Plan:
        plan = super()._write(context, fused, state, folder)
        if plan.movable and not state.moved:
            (folder / FUSED).write_bytes(zlib.compress(fused.to_json().encode(), 1))
        return plan

    def _program(self, folder: Path) -> Program:
        return self._bound(Plan.load(folder / PLAN), _kernels_in(folder))

    def _bound(self, plan: Plan, kernels: Kernels | None) -> Program:
        packers = functools.partial(loading.packer, self.isa and self.isa.plain)
        return Program(plan, kernels, self._weights, self._arenas, self._recent, packers)

    def _planned(self, context: Context, fused: Module, moved: Mapping[str, str]) -> Program:
        """A program whose plan is never stored. Sizes that use the same kernels share them."""
        self.choose_loop(context)
        library = self._library_kinds(context)
        state = self.state(tuned=self._tuned.choose, moved=moved, library=library)
        plan = self._plan(self._lower(fused, state), state)
        symbols = tuple(sorted(state.launches))
        if symbols not in self._libraries:
            write = functools.partial(self._write_kernels, context, state)
            folder = context.cached("builds", [self.key, symbols], write)
            self._libraries[symbols] = _kernels_in(folder)
        return self._bound(plan, self._libraries[symbols])

    def _library_kinds(self, context: Context) -> frozenset[str]:
        def build(probe: Context, library: frozenset[str]) -> Program:
            fused = zlib.compress(self._fuse(probe, self.state()).to_json().encode(), 1)
            return self._replan(fused, library, probe, {})

        if self.settings.precision == "fp32" or not isinstance(self.hardware, Processor):
            return frozenset()
        key = ["library", self.key["source"], self.settings.precision]
        if self._winners is None:
            self._winners = library_race.winners(self.hardware, context, key, build)
        return self._winners

    def _replan(
        self, fused: bytes, library: frozenset[str], context: Context, moved: Mapping[str, str]
    ) -> Program:
        def make(folder: Path) -> None:
            self.choose_loop(context)
            module = Module.from_json(zlib.decompress(fused))
            state = self.state(tuned=self._tuned.choose, moved=moved, library=library)
            self._write(context, module, state, folder)

        key = [self.key, hashlib.sha256(fused).hexdigest(), dict(moved), sorted(library)]
        return self._program(context.cached("builds", key, make))


def _kernels_in(folder: Path) -> Kernels | None:
    return Kernels(folder / LIBRARY) if (folder / LIBRARY).exists() else None
