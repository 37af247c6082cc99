"""Builds one component for an NVIDIA GPU. Building needs nvcc, and only loading needs the GPU."""

from __future__ import annotations

import functools
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from accel.errors import AccelError
from accel.protocol import Budget, Context, Settings, Workload

from ..cpu.compiler import (
    OPTIONS,
    PLAN,
    code_versions,
    compile_each,
    dump_folder,
    require_measurable,
    validate,
)
from ..graph.frontend import export_module, module_of
from ..graph.passes import plan_memory
from ..graph.pipeline import FUSION_PASSES, Passes, optimise
from ..runtime.plan import Plan
from ..target import describe
from ..tuning.choices import Choices
from ..tuning.cuda.platform import CudaPlatform
from . import codegen
from .gpu import gpu_for, records_name
from .kernels.launch import Launch
from .kernels.thread import VECTOR
from .passes import choose_kernels, lower_copies, mixed_precision, stage_operands
from .runtime.program import SUFFIX, CudaProgram
from .runtime.session import Session, open_device
from .sites import Site
from .state import CudaState

CUDA_PASSES: Passes = (
    *FUSION_PASSES,
    ("stage_operands", stage_operands.run),
    ("mixed_precision", mixed_precision.run),
    ("choose_kernels", choose_kernels.run),
)
# These change how a build is run, and not the build. Each is on by default.
SWITCHES = ("cuda_graphs", "library_kernels")
RESOURCES = "resources.json"


class CudaCompiler:
    def __init__(self, settings: Settings) -> None:
        validate(settings, (*OPTIONS, *SWITCHES))
        if settings.precision == "int8":
            raise AccelError(
                'The tvm backend has int8 kernels only for CPUs. Use precision "auto" or "fp32".'
            )
        for name in SWITCHES:
            if not isinstance(settings.options.get(name, True), bool):
                raise AccelError(f'The option "{name}" takes True or False.')
        self._settings = settings
        self._ordinal = (settings.device.index or 0) if settings.device.type == "cuda" else 0
        self.gpu = gpu_for(settings.target, settings.device)
        self._dump = os.fspath(settings.options.get("dump_ir", ""))
        self._any_later = settings.target is not None and "arch" not in describe(settings.target)
        self._choices = Choices.read(settings.tuning_dir, records_name(self.gpu, self._any_later))
        # nvcc's version is left out: the machine that runs the builds may have no nvcc.
        self._code_key = {"gpu": self.gpu.name, **code_versions()}
        self.key = self._code_key | {
            "precision": settings.precision,
            "dump_ir": self._dump,
            "tuning": self._choices.key,
        }
        self.missing_hardware = self.gpu.missing(self._ordinal)

    def build(self, context: Context, folder: Path) -> None:
        dump = dump_folder(self._dump)
        plan, state = self.plan(context, dump)
        plan.save(folder / PLAN)
        if dump:
            shutil.copy(folder / PLAN, dump / PLAN)
        compile_one, resources = functools.partial(self._kernel, context), {}
        entries = compile_each(context, compile_one, state.launches.values())
        for symbol, built in zip(state.launches, entries, strict=True):
            shutil.copy(built / f"{symbol}{SUFFIX}", folder)
            resources[symbol] = json.loads((built / RESOURCES).read_bytes())
        (folder / RESOURCES).write_text(json.dumps(resources, indent=1), encoding="utf-8")

    def load(self, context: Context, folder: Path) -> CudaProgram:
        return CudaProgram(Plan.load(folder / PLAN), folder, self._session)

    def export(self, context: Context, file: Path) -> None:
        export_module(context, file)

    def tune(self, workloads: Sequence[Workload], budget: Budget) -> object:
        from ..tuning.job import tune

        require_measurable(self.missing_hardware, budget)
        return tune(self.platform(workloads), workloads, budget, self._settings.tuning_dir)

    def platform(self, workloads: Sequence[Workload]) -> CudaPlatform:
        def image(launch: Launch) -> bytes:
            built = self._kernel(workloads[0].context, launch)
            return (built / f"{launch.symbol}{SUFFIX}").read_bytes()

        return CudaPlatform(self.gpu, self._any_later, self.sites, image)

    def plan(self, context: Context, dump: Path | None = None) -> tuple[Plan, CudaState]:
        """All of a build but its machine code."""
        state = CudaState(self._settings.precision, self._choices.choose)
        module = optimise(module_of(context), state, dump, CUDA_PASSES)
        return lower_copies.run(plan_memory.run(module, VECTOR), state), state

    def sites(self, context: Context) -> Sequence[Site]:
        state = CudaState(self._settings.precision)
        optimise(module_of(context), state, None, CUDA_PASSES)
        return state.sites

    @functools.cached_property
    def _session(self) -> Session:
        graphs, rivals = (self._settings.options.get(name, True) for name in SWITCHES)
        return Session(open_device(self._ordinal), self._settings.device, graphs, rivals)

    def _kernel(self, context: Context, launch: Launch) -> Path:
        def make(folder: Path) -> None:
            resources = asdict(codegen.compile_kernel(launch, self.gpu))
            (folder / f"{launch.symbol}{SUFFIX}").write_bytes(resources.pop("image"))
            resources["threads"] = launch.kernel.threads
            (folder / RESOURCES).write_text(json.dumps(resources), encoding="utf-8")

        return context.cached("kernels", self._code_key | {"kernel": launch.symbol}, make)
