"""The Inductor backend: packed library products, and TorchInductor's kernels between them."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from typing import TYPE_CHECKING

from accel import machine
from accel.protocol import Availability, Compiler, Settings

if TYPE_CHECKING:
    import torch


class InductorBackend:
    """The entry point. Inductor itself is imported only once something is compiled."""

    def availability(self) -> Availability:
        if machine.system().startswith("Windows"):
            return Availability(False, "it needs gcc's or clang's shared libraries; use WSL")
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if shutil.which(compiler) is None:
            return Availability(
                False, f"no `{compiler}` on PATH to compile kernels with; install it, or set CXX"
            )
        return Availability(True)

    def rank(self, device: torch.device) -> int | None:
        if device.type == "cuda" and importlib.util.find_spec("triton"):
            return 100
        return 50 if device.type == "cpu" else None

    def compiler(self, settings: Settings) -> Compiler:
        from .compiler import InductorCompiler

        return InductorCompiler(settings)
