"""Importing IPEX replaces some of PyTorch's operators. This mends one that then fails."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import intel_extension_for_pytorch as ipex
import torch
from torch import Tensor


@functools.cache
def mend_layer_norm() -> torch.library.Library:
    """Without bf16 instructions, IPEX's layer norm raises under autocast, even in eager models.

    The repair lasts for as long as the result is kept.
    """
    library = torch.library.Library("aten", "IMPL")
    if not ipex._C.onednn_has_bf16_support():
        library.impl("layer_norm", _layer_norm, "AutocastCPU")
    return library


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return torch.native_layer_norm(x, shape, weight, bias, eps)[0]
