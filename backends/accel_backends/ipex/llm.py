"""A language model's RMS norms on `ipex.llm`'s fused operator.

`ipex.llm.optimize` rewrites transformers 4's classes, and fails to import under transformers 5.
"""

from __future__ import annotations

from typing import Any

import torch
from intel_extension_for_pytorch.llm import functional
from torch import fx

from ..shared.nodes import aten, calls, is_fixed, opaque, replace, val


def lower(graph: fx.Graph) -> None:
    for node in calls(graph, aten.mul.Tensor):
        if (
            len(node.all_input_nodes) == 2
            and not is_fixed(node)
            and val(node).dtype == torch.float32
        ):
            first, second = node.all_input_nodes
            if fused := _rms_norm(node, first, second) or _rms_norm(node, second, first):
                replace(node, fused)


def _rms_norm(node: fx.Node, gain: fx.Node, normed: Any) -> fx.Node | None:
    """gain * (x * rsqrt(mean(x ** 2, -1) + eps))"""
    steps = [normed]
    for position, target in enumerate(_RMS_NORM):
        if getattr(steps[-1], "target", None) is not target or steps[-1].kwargs:
            return None
        steps.append(steps[-1].args[0 if position else 1])
    _, _, add, mean, power, x = steps
    is_norm = normed.args[0] is x and power.args[1] == 2 and mean.args[1:] == ([-1], True)
    if not (is_norm and isinstance(add.args[1], float) and val(gain).shape == val(x).shape[-1:]):
        return None
    if val(x).dtype != val(gain).dtype or val(x).ndim < 2 or not val(node).is_contiguous():
        return None
    return opaque(node, val(node), rms_norm, x, gain, add.args[1])


_RMS_NORM = (
    aten.mul.Tensor,
    aten.rsqrt.default,
    aten.add.Tensor,
    aten.mean.dim,
    aten.pow.Tensor_Scalar,
)


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    return functional.rms_norm(x.contiguous(), gain, eps)
