"""Exact rewrites that move work from each call to the weights."""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch
from torch import fx

from .nodes import (
    CONV,
    DECONV,
    LINEAR,
    arguments,
    aten,
    before,
    calls,
    is_fixed,
    only_user,
    replace,
    val,
)

# Q, K and V. More would only spread each one's rows further apart.
_MOST_MERGED = 3


def is_layer(node: Any) -> bool:
    """Whether a product applies fixed weights to something that varies."""
    return (
        not is_fixed(node)
        and all(map(is_fixed, node.all_input_nodes[1:]))
        and (node.args[0] is not node.args[1])
    )


def fold_batch_norms(graph: fx.Graph) -> None:
    for norm in calls(
        graph, aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default
    ):
        given = arguments(norm)
        conv, result = given["input"], norm
        if conv.target is not CONV or only_user(conv) is not norm or given.get("training"):
            continue
        if isinstance(val(norm), tuple | list):
            result = only_user(norm) or norm
            if result.target is not operator.getitem or result.args[1] != 0:
                continue
        if is_layer(conv) and is_layer(norm) and val(conv).ndim == 4:
            layer = arguments(conv)
            scale = before(norm, norm_scale, given["weight"], given["running_var"], given["eps"])
            weight = before(norm, scaled_weight, layer["weight"], scale)
            shifts = layer["bias"], given["running_mean"], given["bias"]
            bias = before(norm, shifted_bias, scale, *shifts, val(conv).dtype)
            replace(result, before(norm, CONV, layer["input"], weight, bias, *conv.args[3:]))


def norm_scale(gain: torch.Tensor | None, variance: torch.Tensor, eps: float) -> torch.Tensor:
    return (variance.double() + eps).rsqrt() * (1 if gain is None else gain)


def scaled_weight(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (weight * scale.view(-1, 1, 1, 1)).to(weight.dtype)


def shifted_bias(
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    shift: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    centred = (0 if bias is None else bias) - mean.double()
    return (centred * scale + (0 if shift is None else shift)).to(dtype)


def merge_projections(graph: fx.Graph) -> None:
    """Neighbouring linear layers on one input, such as Q, K and V, become one product."""
    layers = [node for node in calls(graph, LINEAR) if is_layer(node)]
    layers = [node for node in layers if val(node.args[1]).ndim == 2]
    groups: dict[Any, list[list[fx.Node]]] = collections.defaultdict(list)
    for previous, node in zip([None, *layers], layers, strict=False):
        runs = groups[node.args[0], arguments(node)["bias"] is None]
        if runs and runs[-1][-1] is previous and len(runs[-1]) < _MOST_MERGED:
            runs[-1].append(node)
        else:
            runs.append([node])
    for runs in groups.values():
        for run in runs:
            if len(run) > 1:
                _merge(run)


def _merge(run: list[fx.Node]) -> None:
    first, layers = run[0], [arguments(node) for node in run]

    def joined(name: str) -> fx.Node | None:
        parts = [layer[name] for layer in layers]
        for part in filter(None, parts):
            _hoist(part, first)
        return parts[0] and before(first, aten.cat.default, parts)

    merged = before(first, LINEAR, first.args[0], joined("weight"), joined("bias"))
    start = 0
    for node in run:
        stop = start + val(node).shape[-1]
        replace(node, before(node, aten.slice.Tensor, merged, -1, start, stop))
        start = stop


def _hoist(node: fx.Node, place: fx.Node) -> None:
    if node > place:
        for source in node.all_input_nodes:
            _hoist(source, place)
        place.prepend(node)


def fold_upsampling(graph: fx.Graph) -> None:
    """Doubling each pixel and then a 3x3 convolution is a 4x4 transposed one: 4/9 of the work."""
    for node in calls(graph, CONV):
        given = arguments(node)
        doubled, weight = given["input"], given["weight"]
        if doubled.target is not aten.upsample_nearest2d.vec or not is_layer(node):
            continue
        small, _, factors = doubled.args
        form = {given["groups"], *given["stride"], *given["padding"], *given["dilation"]}
        sizes = [2 * size for size in val(small).shape[2:]]
        is_doubled = sizes == [*val(doubled).shape[2:]] and {*(factors or [2])} == {2}
        if is_doubled and form == {1} and val(weight).shape[2:] == (3, 3):
            spread = before(node, spread_weight, weight)
            replace(node, before(node, DECONV, small, spread, given["bias"], [2, 2], [1, 1]))


def spread_weight(weight: torch.Tensor) -> torch.Tensor:
    """Each tap is the sum of those that fall on one small pixel."""
    padded = torch.nn.functional.pad(weight, (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    return (rows[..., 1:] + rows[..., :-1]).flip(2, 3).transpose(0, 1)
