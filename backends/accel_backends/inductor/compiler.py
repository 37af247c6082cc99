"""Builds a program of library calls and Inductor's kernels."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import torch

from accel import machine
from accel.protocol import Context, Settings

from ..shared import program
from ..shared.cuda_graphs import Recorder
from ..shared.epilogue import reuse_residuals
from ..shared.nodes import CONV, LINEAR, aten
from ..shared.passes import optimised
from ..shared.prepared import Prepared
from ..shared.settings import versions
from . import gpu, onednn, options, pieces, quantisation, thin
from .kernels import Kernels

# Inductor has templates of its own for these, which max-autotune times against the libraries.
_TUNED = (LINEAR, aten.matmul.default, aten.bmm.default, aten._int_mm.default)


class InductorCompiler:
    missing_hardware = None

    def __init__(self, settings: Settings) -> None:
        self._device, self._options = settings.device, options.resolve(settings)
        self._prepared = Prepared()
        self._recorder = settings.shared.setdefault(str(self._device), Recorder(self._device))
        self.tolerance = self._options.tolerance
        # The number of threads decides which loops are run in parallel.
        config = {"cpp.threads": max(2, torch.get_num_threads()), **self._options.config}
        kernel_key = [config, self._hardware(), versions(Path(__file__).parent)]
        self._kernels = Kernels(self._device, config, kernel_key)
        self.key = [repr(dataclasses.replace(self._options, cuda_graphs=False)), kernel_key]

    def _hardware(self) -> list[str]:
        # Kernels are compiled for all that this processor has, and would crash one that has less.
        host = [machine.processor(), *machine.instructions()]
        if self._device.type == "cpu":
            return [*host, torch.backends.cpu.get_cpu_capability()]
        name = torch.cuda.get_device_name(self._device)
        return [*host, str(self._device), name, machine.versions().get("triton", "")]

    def build(self, context: Context, folder: Path) -> None:
        chosen, on_cpu = self._options, self._device.type == "cpu"
        with optimised(context.graph(), self._device, chosen.dtype, chosen.fuse_qkv) as graph:
            quantisation.quantise(graph, chosen.quantisations)
            if on_cpu and not chosen.is_exact:  # 16-bit weights would round a folded LoRA.
                thin.keep_weights_narrow(graph)
            if on_cpu:
                onednn.lower(graph)
            elif chosen.dtype == torch.float32:
                gpu.without_tf32(graph)
            tuned = _TUNED if chosen.config.get("max_autotune") else ()
            found = pieces.cut(graph, leaders=(CONV, *tuned))
            reuse_residuals(graph, onednn.convolve, onednn.convolve_into)
            program.save(graph, folder)
        self._kernels.collect(found, context, folder)

    def load(self, context: Context, folder: Path) -> program.Program:
        loaded = program.Program(folder, self._device, self._prepared, self._kernels.load(folder))
        if self._options.cuda_graphs and not loaded.has_state:
            loaded.run = gpu.Replayed(loaded.run, self._recorder)
        return loaded
