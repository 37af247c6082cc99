"""The TVM backend: Relax passes over the captured graph, and TensorIR kernels for CPUs and GPUs."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from accel import machine
from accel.protocol import Availability, Compiler, Settings, without_collections

from .cuda import nvrtc

if TYPE_CHECKING:
    import torch

X86_LINUX = "Linux on x86_64"


class TvmBackend:
    """The entry point. TVM itself is imported only once something is built."""

    def availability(self) -> Availability:
        system = machine.system()
        if system != X86_LINUX and not (system.startswith("Linux") and nvrtc.version()):
            return Availability(
                False,
                f"its CPU kernels need {X86_LINUX} and its GPU kernels Linux with NVRTC, and this "
                f"is {system}; use another backend",
            )
        if not all(map(importlib.util.find_spec, ("tvm", "tvm_ffi_orcjit"))):
            return Availability(
                False,
                'TVM is not installed, or lacks its loader; install the "tvm" extra: `pip install '
                '".[tvm]"` in accel\'s source folder',
            )
        return Availability(True)

    def rank(self, device: torch.device) -> int | None:
        if device.type == "cuda" and nvrtc.version():
            return 10  # On a GPU "auto" times every backend that has a rank.
        return 100 if device.type == "cpu" and machine.system() == X86_LINUX else None

    @without_collections()
    def compiler(self, settings: Settings) -> Compiler:
        kind = "llvm"
        if settings.target is not None or settings.device.type == "cuda":
            from .host import import_tvm

            import_tvm()
            from .target import kind_of

            kind = kind_of(settings.target, settings.device)
        if kind == "cuda":
            from .cuda.compiler import CudaCompiler

            return CudaCompiler(settings, _tune)
        if kind == "rocm":
            from .cuda.rocm import refusal

            raise refusal()
        from .cpu.loader import CpuLoader

        return CpuLoader(settings, _tune)


def _tune(*arguments: Any) -> object:
    """Only a tuning job imports the tuner."""
    from .tuning.job import tune

    return tune(*arguments)
