"""What the user's options mean for a build."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch

from accel.errors import AccelError
from accel.protocol import Settings

from ..shared import settings as common

# Inductor's own settings, as `tuning_set` leaves them.
_TUNING_SET = {
    "conv_1x1_as_mm": True,
    "coordinate_descent_tuning": True,
    "coordinate_descent_check_all_directions": True,
    "epilogue_fusion": False,
}
# What each scheme may differ from eager fp32 by.
_QUANTISATIONS = {"int8-dynamic": 0.25, "int8-weight-only": 0.25, "int4-weight-only": 0.5}
KNOWN = {
    "dtype": ("auto", *common.DTYPES),
    **common.OPTIONS,
    "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "cuda_graphs": (True, False),
    "quantization": (None, *_QUANTISATIONS),
    "tuning_set": (False, True),
    **dict.fromkeys(_TUNING_SET, (None, False, True)),
}


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype | None
    is_exact: bool  # Whether precision is "fp32".
    fuse_qkv: bool
    quantisations: tuple[str, ...]
    cuda_graphs: bool
    config: dict[str, Any]  # Inductor's.
    tolerance: float | None


def resolve(settings: Settings) -> Options:
    given = common.checked_options("inductor", settings, KNOWN)
    device, mode = settings.device, given["mode"]
    if device.type not in ("cpu", "cuda"):
        raise AccelError(
            f"The inductor backend runs on a CPU or a CUDA GPU, and the model is on {device}. "
            'Move it with `.to("cpu")`.'
        )
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        raise AccelError("On a GPU the inductor backend needs Triton: `pip install triton`.")
    stays_wide = common.stays_in_fp32(settings, given)
    scheme = None if stays_wide else given["quantization"]
    if scheme and settings.precision == "fp32":
        raise common.contradiction("quantization", scheme)
    schemes: tuple[str, ...] = (scheme,) if scheme else ()
    if settings.precision == "int8" and not (scheme or stays_wide):
        schemes = ("int8-dynamic", "int8-weight-only")
    if schemes and not importlib.util.find_spec("torchao"):
        raise AccelError(
            'Quantisation needs torchao. Install the "quantization" extra: '
            '`pip install ".[quantization]"` in accel\'s source folder.'
        )
    config: dict[str, Any] = dict(_TUNING_SET if given["tuning_set"] else {})
    config |= {name: given[name] for name in _TUNING_SET if given[name] is not None}
    if mode.startswith("max-autotune"):
        config = {"max_autotune": True, "coordinate_descent_tuning": True} | config
    return Options(
        dtype=common.compute_dtype(given["dtype"], device),
        is_exact=settings.precision == "fp32" or stays_wide,
        fuse_qkv=given["fuse_qkv"],
        quantisations=schemes,
        cuda_graphs=device.type == "cuda" and given["cuda_graphs"] and "no-cudagraphs" not in mode,
        config=config,
        tolerance=_QUANTISATIONS[scheme] if scheme else common.tolerance(given),
    )
