"""Builds one component for an NVIDIA GPU. Building needs NVRTC, and only loading needs the GPU."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from accel.errors import AccelError
from accel.protocol import Context, Settings
from accel.sizes import Sizes

from ..build_setup import Setup, Tune
from ..compiler import TvmCompiler
from ..graph.ir import Module
from ..graph.open_form import OpenModule
from ..graph.passes import plan_memory
from ..graph.state import BuildState
from ..runtime.plan import Plan
from . import codegen, nvrtc
from .hardware import gpu_for
from .kernels.launch import Launch
from .kernels.thread import VECTOR
from .passes import choose_kernels, fuse_norms, lower_copies, mixed_precision, stage_operands
from .runtime.image import SUFFIX
from .runtime.loader import SWITCHES, Loader
from .runtime.program import CudaProgram
from .state import CudaState

RESOURCES = "resources.json"


class CudaCompiler(TvmCompiler):
    passes = (
        ("stage_operands", stage_operands.run),
        ("mixed_precision", mixed_precision.run),
        ("fuse_norms", fuse_norms.run),
        ("choose_kernels", choose_kernels.run),
    )

    def __init__(self, settings: Settings, tune: Tune) -> None:
        if settings.precision == "int8":
            raise AccelError(
                'The tvm backend has int8 kernels only for CPUs. Use precision "auto" or "fp32".'
            )
        self.gpu = gpu_for(settings.target, settings.device)
        code = {"gpu": self.gpu.name, "nvrtc": nvrtc.version()}
        super().__init__(Setup(settings, self.gpu, code, tuple(SWITCHES)), tune)
        self.key["multiprocessors"] = self.gpu.multiprocessors
        self._loader = Loader(settings, self.gpu.ordinal)

    def state(self, **fields: Any) -> CudaState:
        return CudaState(self.settings.precision, gpu=self.gpu, **fields)

    def load(self, context: Context, folder: Path) -> CudaProgram:
        return self._loader.load(context, folder)

    def load_open(self, folder: Path) -> "_OpenBuild":
        return _OpenBuild(self, OpenModule(folder))

    def load_size(self, context: Context, module: OpenModule, sizes: Sizes) -> CudaProgram:
        """The plan is stored, since under model offload it is loaded for every picture."""

        def write(folder: Path) -> None:
            self._write(context, module.at(sizes), self.state(tuned=self._tuned.choose), folder)

        folder = context.cached("builds", [self.key, module.name, dict(sizes)], write)
        program = self.load(context, folder)
        program.kernels |= {module.name}
        return program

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


@dataclass(frozen=True)
class _OpenBuild:
    compiler: CudaCompiler
    module: OpenModule

    def at(self, context: Context, sizes: Sizes) -> CudaProgram | None:
        is_taken = self.module.takes(sizes)
        return self.compiler.load_size(context, self.module, sizes) if is_taken else None
