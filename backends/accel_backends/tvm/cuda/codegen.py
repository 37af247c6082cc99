"""From a kernel to a fat binary: machine code for one generation of GPUs, and PTX for the next."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from accel.errors import AccelError

from ..tir.native import lower
from .hardware import Gpu
from .kernels.launch import Launch
from .nvcc import find_nvcc

_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_REPORTED = "registers", "bytes smem", "bytes spill stores"
_environment = threading.Lock()


@dataclass(frozen=True)
class Binary:
    """The image that the driver loads, and what ptxas says that the kernel takes."""

    image: bytes
    registers: int
    shared_bytes: int
    spilled_bytes: int


def source(launch: Launch, gpu: Gpu) -> str:
    functions = {launch.symbol: launch.function()}
    # Where it finds a GPU, TVM would go on to compile for that one, and keep no PTX.
    with _environment:
        earlier = os.environ.get(_SOURCE_ONLY)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            return lower(functions, gpu.target).inspect_source()
        finally:
            if earlier is None:
                del os.environ[_SOURCE_ONLY]
            else:
                os.environ[_SOURCE_ONLY] = earlier


def compile_kernel(launch: Launch, gpu: Gpu) -> Binary:
    nvcc, virtual = find_nvcc(), f"compute_{gpu.capability}"
    if nvcc is None:
        raise AccelError(
            "Building for a GPU needs nvcc. Install the CUDA toolkit and put it on PATH or in "
            "CUDA_HOME, or build on another machine and copy the work folder here."
        )
    with tempfile.TemporaryDirectory() as folder:
        text, image = Path(folder, "kernel.cu"), Path(folder, "kernel.fatbin")
        text.write_text(source(launch, gpu), encoding="utf-8")
        # Left uncompressed, the PTX can be read with no other tool.
        flags = ["--fatbin", "-Xfatbin=-compress=false", "-Xptxas=-v", "--disable-warnings"]
        flags.append(f"-gencode=arch={virtual},code=[{gpu.name},{virtual}]")
        command = [nvcc, *flags, str(text), "-o", str(image)]
        with _environment:
            variables = dict(os.environ)
        run = subprocess.run(command, capture_output=True, text=True, check=False, env=variables)
        if run.returncode:
            raise AccelError(
                f"nvcc failed on {launch.symbol}: {run.stderr.strip()[-500:]} Check that `nvcc "
                f"--list-gpu-code` lists {gpu.name}, and that nvcc supports your C++ compiler."
            )
        found = (re.search(rf"(\d+) {what}", run.stderr) for what in _REPORTED)
        return Binary(image.read_bytes(), *(int(match[1]) if match else 0 for match in found))
