"""A language model's RMS norms on `ipex.llm`'s fused operator.

`ipex.llm.optimize` rewrites transformers 4's classes, and fails to import under transformers 5.
"""

from __future__ import annotations

import torch
from intel_extension_for_pytorch.llm import functional
from torch import fx

from ..shared.matching import MUL, match
from ..shared.nodes import aten, calls, cast, is_fixed, opaque, replace, val

_SCALED = (MUL, "gain", ("aten.rms_norm.default", "x", "shape", "weight", "epsilon"))


def lower(graph: fx.Graph) -> None:
    for node in calls(graph, aten.mul.Tensor):
        found, result = match(_SCALED, node), val(node)
        if not found or found["weight"] or not isinstance(found["gain"], fx.Node) or is_fixed(node):
            continue
        is_row = [*val(found["gain"]).shape] == found["shape"] == [result.shape[-1]]
        if is_row and result.ndim > 1 and result.dtype == torch.float32 and result.is_contiguous():
            x, gain = (cast(node, found[name], result.dtype) for name in ("x", "gain"))
            replace(node, opaque(node, result, rms_norm, x, gain, found["epsilon"]))


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    return functional.rms_norm(x.contiguous(), gain, eps)
