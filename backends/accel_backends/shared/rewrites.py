"""Exact rewrites that move work from each call to the weights, or to the build."""

from __future__ import annotations

import collections
import functools
import math
import operator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from accel.protocol import QUANTISED
from accel.sizes import SYMBOLIC

from . import source
from .nodes import (
    ATTENTION,
    CONV,
    DECONV,
    LINEAR,
    ancestors,
    arguments,
    aten,
    before,
    calls,
    cast,
    is_fixed,
    only_user,
    replace,
    val,
)
from .simplify import is_bias

_BATCH_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)


def is_layer(node: Any) -> bool:
    """Whether a product applies fixed weights to something that varies."""
    return (
        not is_fixed(node)
        and all(map(is_fixed, node.all_input_nodes[1:]))
        and (node.args[0] is not node.args[1])
    )


def drop_empty_masks(graph: fx.Graph) -> None:
    """In a trace, transformers spells out an attention mask even where there is no padding."""

    @functools.cache
    def hides_nothing(mask: fx.Node) -> bool:
        body = ancestors(mask)
        if any(node.op == "placeholder" for node in body):  # A weight may change.
            return False
        if any(isinstance(x, SYMBOLIC) for node in body for x in tree_leaves(node.args)):
            return False
        with unset_fake_temporarily():
            value = source.load(source.write([], body, mask), torch.device("cpu"))()
            return bool(value.all() if value.dtype == torch.bool else not value.any())

    for node in calls(graph, ATTENTION):
        mask = arguments(node)["attn_mask"]
        if mask and is_fixed(mask) and hides_nothing(mask):
            node.update_arg(3, None) if node.args[3:] else node.update_kwarg("attn_mask", None)


def fold_batch_norms(graph: fx.Graph, into_weights: bool) -> None:
    """With stored statistics a batch norm is a scale and a shift.

    `into_weights` moves them into the convolution before it, and leaves other batch norms alone.
    Without it they are written out, for a backend whose kernels take them in.
    """
    for norm in calls(graph, *_BATCH_NORMS):
        given, result = arguments(norm), norm
        if given.get("training") or not given["running_mean"]:
            continue
        if isinstance(val(norm), tuple | list):
            result = only_user(norm) or norm
            if result.target is not operator.getitem or result.args[1] != 0:
                continue
        x, new = given["input"], functools.partial(before, norm)
        dtype, rank = val(x).dtype, val(x).ndim
        if not into_weights:
            shape = [-1, *[1] * (rank - 2)]
            scale, shift = (new(aten.reshape.default, a, shape) for a in _scale_and_shift(norm))
            y = new(aten.add.Tensor, new(aten.mul.Tensor, x, scale), shift)
            replace(result, cast(norm, y, dtype))
        elif x.target is CONV and only_user(x) and is_layer(x) and is_layer(norm) and rank == 4:
            scale, shift = _scale_and_shift(norm, arguments(x)["bias"])
            scale = new(aten.reshape.default, scale, [-1, 1, 1, 1])
            weight = cast(norm, new(aten.mul.Tensor, x.args[1], scale), dtype)
            replace(result, new(CONV, x.args[0], weight, cast(norm, shift, dtype), *x.args[3:]))


def _scale_and_shift(norm: fx.Node, offset: fx.Node | None = None) -> tuple[fx.Node, fx.Node]:
    """In at least fp32, for an input to which `offset` is yet to be added."""
    given, new = arguments(norm), functools.partial(before, norm)
    dtype = torch.promote_types(val(given["input"]).dtype, torch.float32)
    names = "running_mean", "running_var", "weight", "bias"
    mean, variance, gain, bias = (given[name] and cast(norm, given[name], dtype) for name in names)
    deviation = new(aten.sqrt.default, new(aten.add.Tensor, variance, given["eps"]))
    scale = new(aten.div.Tensor, gain or 1.0, deviation)
    mean = new(aten.sub.Tensor, mean, offset) if offset else mean
    return scale, new(aten.sub.Tensor, bias or 0.0, new(aten.mul.Tensor, mean, scale))


def merge_projections(
    graph: fx.Graph, max_neighbours: int | None = None, max_weights: float = math.inf
) -> None:
    """Linear layers on one input, such as Q, K and V, become one product.

    With `max_neighbours`, only that many are merged, and only if no other layer runs between them.
    """
    layers = [node for node in calls(graph, LINEAR) if is_layer(node)]
    layers = [node for node in layers if val(node.args[1]).ndim == 2]
    groups: dict[Any, list[list[fx.Node]]] = collections.defaultdict(list)
    for previous, node in zip([None, *layers], layers, strict=False):
        if (bias := arguments(node)["bias"]) and not is_bias(bias, node):
            continue
        # Joined with a plain one, such as a LoRA's, a quantised weight could not be read as it is.
        names = (str(each.meta.get("weight")) for each in ancestors(arguments(node)["weight"]))
        runs = groups[node.args[0], bias is None, any(x.endswith(QUANTISED) for x in names)]
        run = runs[-1] if runs else []
        fits = sum(val(each.args[1]).numel() for each in (*run, node)) <= max_weights
        if max_neighbours:
            fits = fits and run[-1:] == [previous] and len(run) < max_neighbours
        if run and fits:
            run.append(node)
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
        for needed in (each for part in filter(None, parts) for each in ancestors(part)):
            if needed > first:
                first.prepend(needed)
        return parts[0] and before(first, aten.cat.default, parts)

    merged = before(first, LINEAR, first.args[0], joined("weight"), joined("bias"))
    start = 0
    for node in run:
        stop = start + val(node).shape[-1]
        replace(node, before(node, aten.slice.Tensor, merged, -1, start, stop))
        start = stop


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
