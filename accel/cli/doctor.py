"""`accel doctor`."""

from __future__ import annotations

import platform
from argparse import Namespace
from importlib import metadata
from typing import Any

import accel
from accel.cli import flags

_PACKAGES = ("accel-diffusers", "torch", "diffusers", "transformers")


def register(commands: flags.Commands) -> None:
    parser = flags.add_command(commands, "doctor", run, "accel doctor")
    flags.add_work_dir(parser.add_argument)


def run(args: Namespace) -> None:
    """Show the versions, hardware and backends, and check the work folder."""
    import torch

    from accel.store import Store

    work_dir = flags.work_dir(args)
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    facts = {
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in _PACKAGES},
        "processor": f"{platform.machine()}, {vectors}, {threads} threads",
        "gpu": ", ".join(gpus) or "none",
        **{
            f"backend {name}": "available" if state.available else f"unavailable: {state.reason}"
            for name, state in accel.backends().items()
        },
        **(_tvm_facts() if accel.backends()["tvm"].available else {}),
        "work folder": work_dir,
    }
    for name, fact in facts.items():
        print(f"{name:18} {fact}")
    Store(work_dir).require_usable()


def _tvm_facts() -> dict[str, object]:
    import torch

    from accel import registry
    from accel.protocol import Settings

    *_, compiler = registry.choose("tvm", Settings(None, torch.device("cpu"), "auto", {}))
    key: Any = compiler.key
    kernels = key["isa"] or "none, so PyTorch's kernels compute everything"
    return {"tvm": metadata.version("apache-tvm"), "instruction set": kernels}
