"""What every target's compiler does: check the options, run the passes, compile the kernels."""

import abc
import dataclasses
import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Protocol

import tvm
from torch._dispatch.python import enable_python_dispatcher

from accel.errors import AccelError
from accel.machine import source_digest, with_imports
from accel.protocol import (
    Budget,
    Context,
    Executable,
    Graph,
    Settings,
    Workload,
    without_collections,
)
from accel.sizes import conditions

from .graph import open_form
from .graph.frontend import export_module, import_graph, module_of
from .graph.ir import Module
from .graph.pipeline import Passes, optimise, run_passes
from .graph.state import BuildState
from .runtime.plan import PLAN, Plan
from .sites import Site, TunedChoices

MAX_COMPILERS = 8
# The tuner sits above the compilers, so the backend's entry point hands it in.
Tune = Callable[[Any, Sequence[Workload], Budget], object]


class Hardware(Protocol):
    @property
    def records_name(self) -> str:
        """Names the folder of tuning records, and so must never change."""

    @property
    def target(self) -> tvm.target.Target: ...

    def missing(self) -> str | None:
        """What this machine lacks to run the builds."""

    def refusal(self, address: str, model: str) -> str | None:
        """Why a machine's timings would not hold for this hardware, and what to do about it."""


class TvmCompiler(abc.ABC):
    # The target's own passes, which follow fusion.
    passes: ClassVar[Passes]
    options: ClassVar[tuple[str, ...]] = ("dump_ir",)

    def __init__(
        self, settings: Settings, tune: Tune, hardware: Hardware | None, code: Mapping[str, object]
    ) -> None:
        """`code` names the instructions in use. Without `hardware` PyTorch computes everything."""
        if unknown := sorted(set(settings.options) - set(self.options), key=str):
            known = ", ".join(self.options)
            raise AccelError(
                f"Unknown option {unknown[0]!r} for the tvm backend. It knows: {known}."
            )
        if not isinstance(dump := settings.options.get("dump_ir", ""), str | os.PathLike):
            raise AccelError('The option "dump_ir" takes the path of a folder to write the IR to.')
        self.settings, self.hardware = settings, hardware
        self._tune, self._dump = tune, os.fspath(dump)
        self.missing_hardware = hardware.missing() if hardware else None
        place = (settings.tuning_dir, hardware.records_name) if hardware else (None, "")
        self._tuned, here = TunedChoices(*place), Path(__file__).parent
        self._code_key = {"tvm": [version("apache-tvm"), version("apache-tvm-ffi")], **code}
        self.key = self._code_key | {
            "source": source_digest(here, here.with_name("shared")),
            "precision": settings.precision,
            "dump_ir": self._dump,
            "tuning": self._tuned.key,
        }

    def build(self, context: Context, folder: Path) -> None:
        state = self.state(tuned=self._tuned.choose, dump=self._dump_folder())
        self._write(context, self._fuse(context, state), state, folder)

    @abc.abstractmethod
    def load(self, context: Context, folder: Path) -> Executable: ...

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
        self._write_kernels(context, state, folder)
        return plan

    def _write_kernels(self, context: Context, state: BuildState, folder: Path) -> None:
        # Threads suffice, since nearly all the time goes to native code that releases the GIL.
        pool, launches = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_COMPILERS)), state.launches
        try:
            pending = [pool.submit(self.kernel, context, each) for each in launches.values()]
            built = [each.result() for each in context.progress(pending, "kernels")]
        finally:
            pool.shutdown(cancel_futures=True)
        self._link(list(zip(launches.values(), built, strict=True)), folder)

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
