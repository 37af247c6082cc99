"""The options that choose a precision, and the checks of any option."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from accel import machine
from accel.errors import AccelError
from accel.protocol import Settings

OPTIONS = {"fuse_qkv": (True, False), "vae_fp32": (False, True)}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# What a dtype that is asked for by name may differ from eager fp32 by.
_TOLERANCES = {"bf16": 5e-2, "fp16": 1e-2}


def checked_options(
    backend: str, settings: Settings, known: Mapping[str, Sequence[Any]]
) -> dict[str, Any]:
    """`known` lists each option's values, with the default first."""
    if settings.target is not None:
        raise AccelError(
            f"The {backend} backend builds for the device that the model is on, and takes no "
            f'target such as {settings.target!r}. Leave it out, or use backend="tvm".'
        )
    for name, value in settings.options.items():
        if name not in known:
            raise AccelError(
                f"Unknown option {name!r}. The {backend} backend has: {', '.join(known)}."
            )
        if not any(type(value) is type(each) and value == each for each in known[name]):
            choices = ", ".join(map(repr, known[name]))
            raise AccelError(f"The option {name} cannot be {value!r}. Choose one of: {choices}.")
    options = {name: settings.options.get(name, values[0]) for name, values in known.items()}
    if stays_in_fp32(settings, options):
        options["dtype"] = "fp32"
    elif settings.precision == "fp32":
        if options["dtype"] not in ("auto", "fp32"):
            raise contradiction("dtype", options["dtype"])
        options["dtype"] = "fp32"
    return options


def stays_in_fp32(settings: Settings, options: Mapping[str, Any]) -> bool:
    return options["vae_fp32"] and settings.component.partition(".")[0] == "vae"


def contradiction(name: str, value: str) -> AccelError:
    return AccelError(
        f'precision="fp32" rules out the option {name}={value!r}. Leave one of them out.'
    )


def compute_dtype(name: str, device: torch.device) -> torch.dtype | None:
    """None, on a GPU, stands for the model's own 16-bit dtype, or else fp16."""
    if name != "auto":
        return DTYPES[name]
    if device.type != "cpu":
        return None
    is_fast = machine.has_bf16() and torch.backends.mkldnn.is_available()
    return torch.bfloat16 if is_fast else torch.float32


def tolerance(options: Mapping[str, Any]) -> float | None:
    """The compiler's own, if a 16-bit dtype was asked for by name."""
    return _TOLERANCES.get(options["dtype"])


def versions(package: Path) -> dict[str, str]:
    """What a stored build depends on: this package's code, a backend's, and PyTorch."""
    source = machine.source_digest(Path(__file__).parent, package)
    return {"source": source, "torch": torch.__version__}
