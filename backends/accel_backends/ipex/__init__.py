"""The IPEX backend: the captured graph on the Intel Extension for PyTorch's packed layers."""

from __future__ import annotations

from importlib import metadata
from typing import TYPE_CHECKING

from accel.protocol import Availability, Compiler, Settings

if TYPE_CHECKING:
    import torch

PACKAGE = "intel_extension_for_pytorch"
_REMEDY = (
    'in an environment of its own, install the "ipex" extra, which brings torch 2.8: '
    '`pip install ".[ipex]"` in accel\'s source folder'
)


class IpexBackend:
    """The entry point. IPEX's import ends the process if PyTorch or the processor is wrong."""

    def availability(self) -> Availability:
        installed = metadata.version("torch")
        try:
            ipex = metadata.version(PACKAGE)
        except metadata.PackageNotFoundError:
            needs = "" if _series(installed) == "2.8" else f", and needs torch 2.8, not {installed}"
            return Availability(False, f"IPEX is not installed{needs}; {_REMEDY}")
        if _series(ipex) != _series(installed):
            return Availability(
                False, f"IPEX {ipex} needs torch {_series(ipex)}, not {installed}; {_REMEDY}"
            )
        import torch

        if not torch.cpu._is_avx2_supported():
            return Availability(False, "IPEX needs a processor with AVX2; use another backend")
        return Availability(True)

    def rank(self, device: torch.device) -> int | None:
        return 40 if device.type == "cpu" else None

    def compiler(self, settings: Settings) -> Compiler:
        from .compiler import IpexCompiler

        return IpexCompiler(settings)


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])
