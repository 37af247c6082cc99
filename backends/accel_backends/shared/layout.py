"""Channels last for convolutions, and the strides that follow from it."""

from __future__ import annotations

import torch
from torch import fx

from .nodes import CONV, DECONV, LINEAR, aten, before, calls, describe, infer, is_fixed, val


def channels_last(graph: fx.Graph) -> None:
    for node in calls(graph):
        if is_fixed(node):
            infer(node)
        elif node.target in (CONV, DECONV) and val(node).ndim == 4:
            _require(node, 0, torch.channels_last)
            describe(node, val(node).contiguous(memory_format=torch.channels_last))
        elif node.target is LINEAR:
            _require(node, 0, torch.contiguous_format)
            describe(node, val(node).contiguous())
        else:
            infer(node)


def _require(node: fx.Node, position: int, order: torch.memory_format) -> None:
    source = node.args[position]
    if not val(source).is_contiguous(memory_format=order):
        ordered = before(node, aten.contiguous.default, source, memory_format=order)
        node.update_arg(position, ordered)
