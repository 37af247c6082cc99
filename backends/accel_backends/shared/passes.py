"""The passes that every graph goes through, in order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from accel.errors import UnsupportedError
from accel.protocol import Graph

from . import attention, epilogue, layout, precision, rewrites, simplify
from .nodes import HALF_DTYPES, aten, before, calls, cast, infer, val


@contextlib.contextmanager
def optimised(
    graph: Graph, device: torch.device, dtype: torch.dtype | None, fuse_qkv: bool
) -> Iterator[fx.Graph]:
    """A faster copy of the graph, in a context where `nodes` can edit it further.

    Its products are computed in `dtype`. None keeps a 16-bit model as it is, and means fp16 for
    any other.
    """
    _require_static(graph.module.graph)
    with plain_mode(device), FakeTensorMode():
        copy = _on_device(graph, device)
        has_half_dtypes = any(
            val(node).dtype in HALF_DTYPES for node in copy.find_nodes(op="placeholder")
        )
        simplify.simplify(copy)
        if dtype:
            precision.widen(copy)
            simplify.simplify(copy)
        simplify.merge_duplicates(copy)
        attention.fuse_attention(copy)
        rewrites.fold_batch_norms(copy)
        if device.type == "cpu":
            rewrites.fold_upsampling(copy)
        if fuse_qkv:
            rewrites.merge_projections(copy)
        if dtype in HALF_DTYPES or not (dtype or has_half_dtypes):
            precision.narrow(copy, dtype or torch.float16)
        layout.channels_last(copy)
        _restore_results(copy, graph.module.graph)
        simplify.merge_duplicates(copy)
        if device.type == "cpu":
            epilogue.mark_fusable_relus(copy)
        yield copy


@contextlib.contextmanager
def plain_mode(device: torch.device) -> Iterator[None]:
    """A build may start under any of the caller's modes."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _require_static(graph: fx.Graph) -> None:
    for node in calls(graph):
        values = tree_leaves(node.meta.get("val"))
        if not all(
            torch.is_tensor(v) and all(type(n) is int for n in v.shape)
            for v in values
            if v is not None
        ):
            raise UnsupportedError(f"the result of {node.target} depends on a tensor's values")
        if node.target is aten.as_strided.default:
            raise UnsupportedError("it uses as_strided, which depends on how tensors are laid out")


def _on_device(graph: Graph, device: torch.device) -> fx.Graph:
    """Python numbers arrive as tensors on the CPU, which a CUDA graph could not follow."""

    def moved(argument: Any) -> Any:
        return device if isinstance(argument, torch.device) else argument

    copy = fx.Graph()
    copy.output(copy.graph_copy(graph.module.graph, {}))
    names = iter(graph.weights)
    for node in copy.find_nodes(op="placeholder"):
        like, name = val(node), next(names, None)
        value = torch.empty(like.shape, dtype=like.dtype, device=device)
        node.meta = {"val": value, "fixed": name is not None, "weight": name}
    for node in calls(copy):
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)  # type: ignore[misc]
        infer(node)
    return copy


def _restore_results(graph: fx.Graph, original: fx.Graph) -> None:
    """Give each result the dtype that eager gives it, and keep a contiguous one so."""
    output = graph.output_node()
    results: Any = output.args[0]
    likes = [val(node) for node in original.output_node().args[0]]  # type: ignore[union-attr]
    restored = []
    for node, like in zip(results, likes, strict=True):
        node = cast(output, node, like.dtype)
        if like.is_contiguous() and not val(node).is_contiguous():
            node = before(output, aten.contiguous.default, node)
        restored.append(node)
    output.args = (tuple(restored),)
    output.meta = {"likes": likes, "fixed": False}
