"""Make a pipeline or a PyTorch model fast with one line, and change nothing else about it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from accel.errors import AccelError, FallbackWarning

if TYPE_CHECKING:
    from accel.api import compile, report, restore
    from accel.registry import backends
    from accel.tools.benchmarking import Benchmark, benchmark
    from accel.tools.exporting import export
    from accel.tools.profiling import profile
    from accel.tools.tuning import tune

__all__ = [
    "AccelError",
    "Benchmark",
    "FallbackWarning",
    "backends",
    "benchmark",
    "compile",
    "export",
    "profile",
    "report",
    "restore",
    "tune",
]

# Loaded on first use, so that `import accel` does not wait for torch.
_HOMES = {
    "backends": "registry",
    "Benchmark": "tools.benchmarking",
    "benchmark": "tools.benchmarking",
    "compile": "api",
    "report": "api",
    "restore": "api",
    "export": "tools.exporting",
    "profile": "tools.profiling",
    "tune": "tools.tuning",
}


def __getattr__(name: str) -> Any:
    import importlib

    if name not in _HOMES:
        raise AttributeError(f"module 'accel' has no attribute {name!r}")
    return getattr(importlib.import_module(f"accel.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
