"""Process-wide and per-thread switches, by the name that code reads each one with."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable

import torch

_FUNCTIONS = {
    torch: (
        *("are_deterministic_algorithms_enabled", "get_float32_matmul_precision"),
        *("get_num_threads", "is_grad_enabled", "is_inference_mode_enabled"),
    ),
    torch.backends.cuda: ("flash_sdp_enabled", "math_sdp_enabled", "mem_efficient_sdp_enabled"),
}
_CUDNN = ("enabled", "benchmark", "deterministic")
WARNINGS = "warnings.filters"


def warnings_repeat() -> bool:
    """By default a line warns only once. Libraries add filters for classes of their own."""
    return any(
        action in ("always", "all", "error") and category.__module__ == "builtins"
        for action, _, category, *_ in warnings.filters
    )


def log_level(name: str) -> object:
    logger = logging.getLogger(name)
    return logger.getEffectiveLevel(), logger.disabled, logger.manager.disable


SWITCHES: dict[str, Callable[[], object]] = {
    **{name: getattr(home, name) for home, names in _FUNCTIONS.items() for name in names},
    WARNINGS: warnings_repeat,
    "set_grad_enabled": torch.is_grad_enabled,
    "cudnn": lambda: [getattr(torch.backends.cudnn, name) for name in _CUDNN],
    "mkldnn": lambda: torch.backends.mkldnn.enabled,
    "allow_tf32": torch.get_float32_matmul_precision,
    "get_autocast_dtype": lambda: list(map(torch.get_autocast_dtype, ("cpu", "cuda"))),
}

# A call that uses one of these changes the rest of the program.
SETTERS = frozenset(
    {"set_default_device", "set_default_dtype", "set_float32_matmul_precision"}
    | {"set_flush_denormal", "set_num_threads", "use_deterministic_algorithms"}
)
