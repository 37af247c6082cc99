"""What the figures were measured on."""

from __future__ import annotations

import os
import platform
from importlib import metadata
from pathlib import Path

_PACKAGES = ("accel-diffusers", "torch", "diffusers", "transformers", "apache-tvm", "openvino")
_NOTABLE_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16")


def has_bf16() -> bool:
    """Without these instructions, PyTorch's bf16 convolutions are hundreds of times slower."""
    return "avx512_bf16" in _cpuinfo().get("flags", "").split()


def processor() -> str:
    info = _cpuinfo()
    if "model name" not in info:
        return platform.processor() or platform.machine()
    flags = [flag for flag in _NOTABLE_FLAGS if flag in info.get("flags", "").split()]
    # Virtual machines hide the product's name, so the family and model identify it.
    details = [f"family {info.get('cpu family')}", f"model {info.get('model')}", *flags]
    return f"{info['model name']} ({', '.join(details)}), {os.cpu_count()} logical cores"


def versions() -> dict[str, str]:
    installed = {package.name: package.version for package in metadata.distributions()}
    return {name: installed[name] for name in _PACKAGES if name in installed}


def _cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
