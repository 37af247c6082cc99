"""Builds one component for an x86 processor."""

import functools
import shutil
import tempfile
import threading
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accel.protocol import Context

from ..build_setup import Setup, Tune
from ..compiler import TvmCompiler
from ..graph.ir import Module
from ..graph.passes import plan_memory
from ..graph.state import BuildState
from ..runtime.plan import Plan
from ..tir import objects
from . import codegen, dispatcher, loops
from .hardware import Processor
from .kernels.generated import Generated
from .kernels.launch import Launch
from .passes import choose_kernels, lower_copies, mixed_precision, watch
from .runtime.kernels import LIBRARY
from .runtime.movable import FUSED
from .state import CpuState

OBJECT = "kernel.o"


class CpuCompiler(TvmCompiler):
    passes = (
        ("mixed_precision", mixed_precision.run),
        ("watch", watch.run),
        ("choose_kernels", choose_kernels.run),
    )

    def __init__(self, setup: Setup, tune: Tune, processor: Processor | None) -> None:
        super().__init__(setup, tune)
        self.isa = processor.isa if processor else None
        self._undecided = processor if setup.settings.precision != "fp32" else None
        self._deciding = threading.Lock()

    def choose_loop(self, context: Context) -> None:
        """Call this before making kernels."""
        with self._deciding:
            if self._undecided:
                self.isa = loops.choose(self._undecided, context, self._code_key)
                self._code_key = self._code_key | {"paired_rows": self.isa.paired_rows}
                self._undecided = None

    def build(self, context: Context, folder: Path) -> None:
        self.choose_loop(context)
        super().build(context, folder)

    def fused(self, context: Context) -> bytes:
        """What a build keeps as `FUSED`."""
        return _compressed(self._fuse(context, self.state()))

    def rebuild(
        self,
        context: Context,
        fused: bytes,
        moved: Mapping[str, str],
        library: frozenset[str],
        folder: Path,
    ) -> None:
        """With some layers in more exact forms, or with some kinds of them handed to oneDNN."""
        module = Module.from_json(zlib.decompress(fused))
        self._write(context, module, self._state_with(context, moved, library), folder)

    def plan_size(
        self, context: Context, fused: Module, moved: Mapping[str, str], library: frozenset[str]
    ) -> tuple[Plan, BuildState]:
        state = self._state_with(context, moved, library)
        return self._plan(self._lower(fused, state), state), state

    def state(self, **fields: Any) -> BuildState:
        if not self.isa:
            return super().state(**fields)
        return CpuState(self.settings.precision, isa=self.isa, **fields)

    def _state_with(
        self, context: Context, moved: Mapping[str, str], library: frozenset[str]
    ) -> BuildState:
        self.choose_loop(context)
        return self.state(tuned=self._tuned.choose, moved=moved, library=library)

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
            (folder / FUSED).write_bytes(_compressed(fused))
        return plan


def _compressed(module: Module) -> bytes:
    return zlib.compress(module.to_json().encode(), 1)
