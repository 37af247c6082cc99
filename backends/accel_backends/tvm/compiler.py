"""What every target's compiler does: run the passes, and compile the kernels."""

import abc
import dataclasses
import functools
import inspect
import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

from torch._dispatch.python import enable_python_dispatcher

from accel.errors import AccelError
from accel.machine import source_digest, with_imports
from accel.protocol import (
    Budget,
    Context,
    Graph,
    Workload,
    without_collections,
)
from accel.sizes import conditions

from .build_setup import Setup, Tune
from .graph import open_form
from .graph.frontend import export_module, import_graph, module_of
from .graph.ir import Module
from .graph.pipeline import Passes, optimise, run_passes
from .graph.state import BuildState
from .runtime.plan import PLAN, Plan
from .sites import Site

MAX_COMPILERS = 8


class TvmCompiler(abc.ABC):
    # The target's own passes, which follow fusion.
    passes: ClassVar[Passes]

    def __init__(self, setup: Setup, tune: Tune) -> None:
        self.settings, self.hardware, self.key = setup.settings, setup.hardware, setup.key
        self.missing_hardware, self._tune = setup.missing_hardware, tune
        self._tuned, self._dump, self._code_key = setup.tuned, setup.dump, setup.code_key

    def build(self, context: Context, folder: Path) -> None:
        state = self.state(tuned=self._tuned.choose, dump=self._dump_folder())
        self._write(context, self._fuse(context, state), state, folder)

    def build_open(self, graph: Graph, folder: Path) -> None:
        state = self.state()
        with enable_python_dispatcher():  # Not all of PyTorch's own shape rules take symbols.
            fused = optimise(import_graph(graph, state.has_kernels), state)
        open_form.save(folder, fused, conditions(graph.symbols[0]))

    def export(self, context: Context, file: Path) -> None:
        export_module(context, file)

    def tune(self, workloads: Sequence[Workload], budget: Budget) -> object:
        return self._tune(self, workloads, budget)

    def state(self, **fields: Any) -> BuildState:
        return BuildState(self.settings.precision, has_kernels=bool(self.hardware), **fields)

    def plan(self, context: Context) -> tuple[Plan, BuildState]:
        """All of a build but its machine code."""
        state = self.state(tuned=self._tuned.choose)
        return self._plan(self._lower(self._fuse(context, state), state), state), state

    def sites(self, context: Context, moved: Mapping[str, str] | None = None) -> Sequence[Site]:
        state = self.state(moved=moved or {})
        self._lower(self._fuse(context, state), state)
        return state.sites

    def kernel(self, context: Context, launch: Any) -> Path:
        """The store's folder with a kernel's machine code, which builds and tuning share."""
        codegen = Path(inspect.getfile(type(self))).with_name("codegen.py")
        source = source_digest(*with_imports(codegen, *sorted(_files(launch.kernel))))
        key = self._code_key | {"kernel": launch.symbol, "source": source}
        return context.cached("kernels", key, functools.partial(self._compile, launch))

    @abc.abstractmethod
    def _plan(self, module: Module, state: BuildState) -> Plan: ...

    @abc.abstractmethod
    def _compile(self, launch: Any, folder: Path) -> None: ...

    @abc.abstractmethod
    def _link(self, kernels: Sequence[tuple[Any, Path]], folder: Path) -> None:
        """Put each launch's machine code, from its folder in the store, into a build."""

    @without_collections()
    def _fuse(self, context: Context, state: BuildState) -> Module:
        return optimise(module_of(context, state.has_kernels), state)

    def _lower(self, fused: Module, state: BuildState) -> Module:
        return run_passes(self.passes, fused, state) if state.has_kernels else fused

    def _write(self, context: Context, fused: Module, state: Any, folder: Path) -> Plan:
        with without_collections():
            plan = self._plan(self._lower(fused, state), state)
            for place in filter(None, (folder, state.dump)):
                plan.save(place / PLAN)
        self.write_kernels(context, state, folder)
        return plan

    def write_kernels(self, context: Context, state: BuildState, folder: Path) -> None:
        # Threads suffice, since nearly all the time goes to native code that releases the GIL.
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_COMPILERS))
        # Products take longest to compile, and one that came last would leave the other cores idle.
        launches = sorted(state.launches.values(), key=lambda launch: not launch.flops)
        try:
            pending = [pool.submit(self.kernel, context, each) for each in launches]
            built = [each.result() for each in context.progress(pending, "kernels")]
        finally:
            pool.shutdown(cancel_futures=True)
        self._link(list(zip(launches, built, strict=True)), folder)

    def _dump_folder(self) -> Path | None:
        if not self._dump:
            return None
        try:
            Path(self._dump).mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="build-", dir=self._dump))
        except OSError as error:
            raise AccelError(
                f"Cannot write the IR to {self._dump}: {error.strerror}. Give the option "
                '"dump_ir" a folder that you can write to.'
            ) from error


def _files(value: Any) -> set[Path]:
    """Where a kernel's class is defined, and the classes of its fields."""
    if dataclasses.is_dataclass(value):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return {Path(inspect.getfile(type(value))), *_files(fields)}
    return {file for each in value for file in _files(each)} if isinstance(value, tuple) else set()
