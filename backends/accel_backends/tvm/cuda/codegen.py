"""From a kernel to an image: machine code for one generation of GPUs, and PTX for the next."""

from __future__ import annotations

import os
import re
import threading
from dataclasses import dataclass

from ..tir.native import lower
from . import nvrtc
from .hardware import Gpu
from .kernels.launch import Launch
from .runtime import image

_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_REPORTED = "registers", "bytes smem", "bytes spill stores"
_environment = threading.Lock()
# TVM includes headers that only a toolkit has, and our kernels need no more of them than this.
_INCLUDE = re.compile(r"^\s*(#include <|using cuda::std::).*$", re.MULTILINE)
_TYPES = {"char": 8, "short": 16, "int": 32, "long long": 64}
_PREAMBLE = "".join(
    f"typedef signed {name} int{bits}_t; typedef unsigned {name} uint{bits}_t;\n"
    for name, bits in _TYPES.items()
)
_PREAMBLE += "#define CUDART_INF_F __int_as_float(0x7f800000)\n"
_PREAMBLE += "#define CUDART_NAN_F __int_as_float(0x7fffffff)\n"


@dataclass(frozen=True)
class Binary:
    """The image that the driver loads, and what ptxas says that the kernel takes."""

    image: bytes
    registers: int
    shared_bytes: int
    spilled_bytes: int


def source(launch: Launch, gpu: Gpu) -> str:
    functions = {launch.symbol: launch.function(gpu.capability)}
    # Where it finds a GPU, TVM would go on to compile for that one, and keep no PTX.
    with _environment:
        earlier = os.environ.get(_SOURCE_ONLY)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            return _PREAMBLE + _INCLUDE.sub("", lower(functions, gpu.target).inspect_source())
        finally:
            if earlier is None:
                del os.environ[_SOURCE_ONLY]
            else:
                os.environ[_SOURCE_ONLY] = earlier


def compile_kernel(launch: Launch, gpu: Gpu) -> Binary:
    text, bounds = source(launch, gpu), f"__launch_bounds__({launch.kernel.threads}"
    binary = _compiled(launch, text, gpu)
    if binary.spilled_bytes:  # ptxas may spill so that more blocks fit, unless one is enough.
        return _compiled(launch, text.replace(bounds, f"{bounds}, 1"), gpu)
    return binary


def _compiled(launch: Launch, text: str, gpu: Gpu) -> Binary:
    cubin, ptx, log = nvrtc.compiled(launch.symbol, text, gpu.capability)
    found = (re.search(rf"(\d+) {what}", log) for what in _REPORTED)
    registers, static, spilled = (int(match[1]) if match else 0 for match in found)
    return Binary(image.joined(cubin, ptx), registers, static + launch.shared_bytes, spilled)
