"""Builds a program of library calls and Inductor's kernels."""

from __future__ import annotations

from pathlib import Path

import torch

from accel.protocol import Context, Settings

from ..shared import program
from ..shared.passes import optimised
from ..shared.prepared import Prepared
from ..shared.settings import FLAG, checked_options, compute_dtype, dtype_tolerance, versions
from . import kernels, onednn, pieces

OPTIONS = {"dtype": ("auto", "bf16", "fp16", "fp32"), "vae_fp32": FLAG}


class InductorCompiler:
    missing_hardware = None

    def __init__(self, settings: Settings) -> None:
        options = checked_options("inductor", settings, OPTIONS)
        self._device = settings.device
        self._dtype = compute_dtype(options["dtype"], settings.device)
        self._prepared = Prepared(settings.device)
        self.tolerance = dtype_tolerance(options["dtype"])
        self._config = {"cpp.threads": max(2, torch.get_num_threads())}
        self._kernel_key = [self._config, versions(Path(__file__).parent)]
        self.key = [str(self._dtype), self._kernel_key]

    def build(self, context: Context, folder: Path) -> None:
        with optimised(context.graph(), self._device, self._dtype) as graph:
            onednn.lower(graph)
            found = pieces.cut(graph, ())
            onednn.reuse_residuals(graph)
            program.save(graph, folder)
        kernels.collect(found, self._device, self._config, self._kernel_key, context, folder)

    def load(self, context: Context, folder: Path) -> program.Program:
        functions = kernels.load(folder, self._device)
        return program.Program(folder, self._device, self._prepared, functions)
