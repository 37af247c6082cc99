"""Builds one component for an NVIDIA GPU. Building needs NVRTC, and only loading needs the GPU."""

import json
import shutil
import weakref
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accel.errors import AccelError
from accel.protocol import Context, Settings

from ..compiler import Tune, TvmCompiler
from ..graph.ir import Module
from ..graph.passes import plan_memory
from ..graph.state import BuildState
from ..runtime.plan import PLAN, Plan
from . import codegen, nvrtc
from .hardware import gpu_for
from .kernels.launch import Launch
from .kernels.thread import VECTOR
from .passes import choose_kernels, fuse_norms, lower_copies, mixed_precision, stage_operands
from .runtime.image import SUFFIX
from .runtime.program import CudaProgram
from .runtime.session import Session, Workspace, open_device
from .state import CudaState

# These change how a build is run, and not the build. Each is on by default.
SWITCHES = ("cuda_graphs", "library_kernels")
RESOURCES = "resources.json"


class CudaCompiler(TvmCompiler):
    passes = (
        ("stage_operands", stage_operands.run),
        ("mixed_precision", mixed_precision.run),
        ("fuse_norms", fuse_norms.run),
        ("choose_kernels", choose_kernels.run),
    )
    options = (*TvmCompiler.options, *SWITCHES)

    def __init__(self, settings: Settings, tune: Tune) -> None:
        if settings.precision == "int8":
            raise AccelError(
                'The tvm backend has int8 kernels only for CPUs. Use precision "auto" or "fp32".'
            )
        for name in SWITCHES:
            if not isinstance(settings.options.get(name, True), bool):
                raise AccelError(f'The option "{name}" takes True or False.')
        self.gpu = gpu_for(settings.target, settings.device)
        super().__init__(settings, tune, self.gpu, {"gpu": self.gpu.name, "nvrtc": nvrtc.version()})
        self.key["multiprocessors"] = self.gpu.multiprocessors
        # Only loaded builds hold these, so that unloading the last frees the GPU's memory.
        self._sessions: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()
        self._workspaces = settings.shared.setdefault("cuda", weakref.WeakValueDictionary())

    def state(self, **fields: Any) -> CudaState:
        return CudaState(self.settings.precision, gpu=self.gpu, **fields)

    def load(self, context: Context, folder: Path) -> CudaProgram:
        return CudaProgram(Plan.load(folder / PLAN), folder, self._session(), context)

    def _plan(self, module: Module, state: BuildState) -> Plan:
        return lower_copies.run(plan_memory.run(module, VECTOR, spares_work=True), state)

    def _compile(self, launch: Launch, folder: Path) -> None:
        resources = asdict(codegen.compile_kernel(launch, self.gpu))
        (folder / f"{launch.symbol}{SUFFIX}").write_bytes(resources.pop("image"))
        resources["threads"] = launch.kernel.threads
        (folder / RESOURCES).write_text(json.dumps(resources), encoding="utf-8")

    def _link(self, kernels: Sequence[tuple[Launch, Path]], folder: Path) -> None:
        resources = {}
        for launch, built in kernels:
            shutil.copy(built / f"{launch.symbol}{SUFFIX}", folder)
            resources[launch.symbol] = json.loads((built / RESOURCES).read_bytes())
        (folder / RESOURCES).write_text(json.dumps(resources, indent=1), encoding="utf-8")

    def _session(self) -> Session:
        ordinal = self.gpu.ordinal
        if (session := self._sessions.get(ordinal)) is None:
            workspace = self._workspaces.get(ordinal) or Workspace(open_device(ordinal))
            switches = {name: self.settings.options.get(name, True) for name in SWITCHES}
            session = Session(workspace, self.settings.device, **switches)
            self._workspaces[ordinal], self._sessions[ordinal] = workspace, session
        return session
