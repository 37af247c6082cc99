"""The hardware and the code that builds and figures depend on."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_PACKAGES = (
    *("accel-diffusers", "torch", "diffusers", "transformers"),
    *("apache-tvm", "intel_extension_for_pytorch", "torchao", "triton"),
)
_NOTABLE_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16")
# Patterns, since parsing all the source would add half a second to every start. They have no
# possessive quantifiers, which Python gets wrong before 3.11.5.
_LONG = r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
_SHORT = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_STRING = "|".join(each.replace('"', quote) for each in (_LONG, _SHORT) for quote in "\"'")
_GAP = r"(?: *(?:#[^\n]*)?\n)+"
_PROSE = re.compile(
    rf"(?=[\"'#:\n ])(?:(:|\A){_GAP} *{_LONG}(?=\n){_GAP}|({_STRING})|{_GAP})", re.DOTALL
)
_IMPORT = re.compile(r"^ *from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def system() -> str:
    """Such as "Linux on x86_64"."""
    return f"{platform.system().replace('Darwin', 'macOS')} on {platform.machine()}"


def has_bf16() -> bool:
    """Without these instructions, PyTorch's bf16 convolutions are hundreds of times slower."""
    return _has_any("avx512_bf16", "bf16")


def has_fp16() -> bool:
    return _has_any("avx512_fp16", "asimdhp")


def emulates(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether PyTorch must emulate a 16-bit dtype there, which is far slower than fp32."""
    is_native = has_bf16 if str(dtype) == "torch.bfloat16" else has_fp16
    return device.type == "cpu" and not is_native()


def processor() -> str:
    info = _cpuinfo()
    if "model name" not in info:
        return _mac_processor() or platform.processor() or platform.machine()
    flags = [flag for flag in _NOTABLE_FLAGS if flag in info.get("flags", "").split()]
    # Virtual machines hide the product's name, so the family and model identify it.
    details = [f"family {info.get('cpu family')}", f"model {info.get('model')}", *flags]
    return f"{info['model name']} ({', '.join(details)}), {os.cpu_count()} logical cores"


def versions(*others: str) -> dict[str, str]:
    """Python's version, and those of the libraries that are installed."""
    found = {"python": platform.python_version()}
    for name in (*_PACKAGES, *others):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@functools.cache
def source_digest(*sources: Path) -> str:
    """Names the code in these files and folders, or else accel's own, for the keys of what it
    stores. Comments, docstrings and blank lines do not count."""
    hashed = hashlib.sha256()
    for source in sources or [Path(__file__).parent]:
        for path in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
            hashed.update(_code(path).encode())
    return hashed.hexdigest()


@functools.cache
def with_imports(*files: Path) -> list[Path]:
    """These files, and all the modules that their relative imports lead to."""
    found = list(files)
    for file in found:
        for dots, module, names in _IMPORT.findall(_code(file)):
            base = file.parents[len(dots) - 1].joinpath(*module.split("."))
            for stem in (base, *(base / name for name in re.findall(r"\w+", names))):
                if (path := stem.with_suffix(".py")) not in found and path.is_file():
                    found.append(path)
    return sorted(found)


def instructions() -> list[str]:
    """The processor's features, by Linux's names."""
    info = _cpuinfo()
    return sorted(info.get("flags", info.get("Features", "")).split())


@functools.cache
def _code(path: Path) -> str:
    text = "\n" + path.read_text(encoding="utf-8")
    return _PROSE.sub(lambda match: match[2] or f"{match[1] or ''}\n", text)


@functools.cache
def _mac_processor() -> str:
    """Such as "Apple M3", where `platform` says "arm". One Mac's builds may not suit another."""
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _has_any(*flags: str) -> bool:
    return not set(flags).isdisjoint(instructions())


def _cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
