"""Builds a program whose layers are IPEX's."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from accel import machine
from accel.errors import AccelError
from accel.protocol import Context, Settings

from ..shared import program
from ..shared.passes import optimised
from ..shared.prepared import Prepared
from ..shared.settings import OPTIONS, checked_options, compute_dtype, tolerance, versions
from . import PACKAGE, layers, llm, repairs

_KNOWN = {"dtype": ("auto", "bf16", "fp32"), **OPTIONS}


class IpexCompiler:
    missing_hardware = None

    def __init__(self, settings: Settings) -> None:
        options = checked_options("ipex", settings, _KNOWN)
        if settings.device.type != "cpu":
            raise AccelError(
                f"The ipex backend runs on the CPU, and the model is on {settings.device}. Move it "
                'with `.to("cpu")`, or use backend="inductor".'
            )
        if settings.precision == "int8":
            raise AccelError(
                'The ipex backend has no int8. Use precision "auto" or "fp32", or '
                'backend="inductor".'
            )
        repairs.mend_layer_norm()
        self._device = settings.device
        self._dtype = compute_dtype(options["dtype"], settings.device)
        self._prepared = Prepared()
        self.tolerance = tolerance(options)
        self._fuse_qkv = options["fuse_qkv"]
        self.key = [
            str(self._dtype),
            self._fuse_qkv,
            machine.processor(),
            metadata.version(PACKAGE),
            versions(Path(__file__).parent),
        ]

    def build(self, context: Context, folder: Path) -> None:
        with optimised(context.graph(), self._device, self._dtype, self._fuse_qkv) as graph:
            llm.lower(graph)
            layers.lower(graph)
            # IPEX's operators ask for writable addresses, so the guard would hash on each call.
            program.save(graph, folder, borrow=False)

    def load(self, context: Context, folder: Path) -> program.Program:
        return program.Program(folder, self._device, self._prepared)
