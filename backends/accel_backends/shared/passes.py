"""The FX passes in order: those of every backend, and those of PyTorch's runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map

from accel.errors import UnsupportedError
from accel.protocol import Graph
from accel.sizes import add_copy

from . import epilogue, layout, precision, rewrites, simplify
from .nodes import HALF_DTYPES, aten, before, calls, cast, describe, infer, val
from .recognise import recognise

# Q, K and V. More would only spread each one's rows further apart.
_MAX_MERGED = 3


def editable(graph: Graph) -> fx.Graph:
    """A copy of it that `nodes` can edit, with values on the meta device."""
    copy, names = fx.Graph(), iter(graph.weights)
    copies: dict[fx.Node, Any] = {}
    for node in graph.module.graph.nodes:
        if str(node.target).startswith("aten.as_strided"):
            raise UnsupportedError("it uses as_strided, which depends on how tensors are laid out")
        if isinstance(node.meta.get("val"), torch.dtype):
            copies[node] = val(node)
        elif node.users or node.op != "call_function":
            new = copies[node] = add_copy(copy, node, copies)
            if node.op == "placeholder":
                name = next(names, None)
                new.meta = {"val": _on_meta(node), "fixed": name is not None, "weight": name}
            elif node.op == "call_function":
                describe(new, _on_meta(node))
    return copy


def _on_meta(node: fx.Node) -> Any:
    def like(x: Any) -> torch.Tensor | None:
        if x is None:
            return None
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    return tree_map(like, node.meta.get("val"))


def rewrite(graph: fx.Graph) -> None:
    """The rewrites that suit every backend and every target."""
    simplify.simplify(graph)
    simplify.merge_duplicates(graph)
    recognise(graph)
    rewrites.drop_empty_masks(graph)


@contextlib.contextmanager
def optimised(
    graph: Graph, device: torch.device, dtype: torch.dtype | None, fuse_qkv: bool
) -> Iterator[fx.Graph]:
    """A copy of the graph for PyTorch's runtime, in a context where `nodes` can edit it further.

    Its products are computed in `dtype`. None keeps a 16-bit model as it is, and means fp16 for
    any other.
    """
    copy = editable(graph)
    with plain_mode(device), FakeTensorMode():
        _move(copy, device)
        has_half_dtypes = any(
            val(node).dtype in HALF_DTYPES for node in copy.find_nodes(op="placeholder")
        )
        if dtype:
            simplify.simplify(copy)
            precision.widen(copy)
        rewrite(copy)
        rewrites.fold_batch_norms(copy, into_weights=True)
        if device.type == "cpu":
            rewrites.fold_upsampling(copy)
        if fuse_qkv:
            rewrites.merge_projections(copy, _MAX_MERGED)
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


def _move(graph: fx.Graph, device: torch.device) -> None:
    """Python numbers arrive as tensors on the CPU, which a CUDA graph could not follow."""

    def moved(argument: Any) -> Any:
        return device if isinstance(argument, torch.device) else argument

    for node in graph.find_nodes(op="placeholder"):
        node.meta["val"] = torch.empty(val(node).shape, dtype=val(node).dtype, device=device)
    for node in calls(graph):
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)  # type: ignore[misc]
        infer(node)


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
