"""The TVM backend: Relax passes over the captured graph, and TensorIR kernels for the CPU."""

from __future__ import annotations

import importlib.util
import shutil
from typing import TYPE_CHECKING

from accel.protocol import Availability, Compiler, Settings

if TYPE_CHECKING:
    import torch


class TvmBackend:
    """The entry point. TVM itself is imported only once something is compiled."""

    def availability(self) -> Availability:
        if importlib.util.find_spec("tvm") is None:
            return Availability(
                False,
                'TVM is not installed; install the "tvm" extra: `pip install ".[tvm]"` in '
                "accel's source folder",
            )
        if shutil.which("cc") is None:
            return Availability(False, "no `cc` on PATH to link kernels with; install gcc or clang")
        return Availability(True)

    def rank(self, device: torch.device) -> int | None:
        return 100 if device.type == "cpu" else None

    def compiler(self, settings: Settings) -> Compiler:
        from .compiler import TvmCompiler

        return TvmCompiler(settings)
