"""PyTorch's process-wide and per-thread switches, by the name that code reads each one with."""

from __future__ import annotations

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

SWITCHES: dict[str, Callable[[], object]] = {
    **{name: getattr(home, name) for home, names in _FUNCTIONS.items() for name in names},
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
