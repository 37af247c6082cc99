"""Attention that a model spells out, as softmax(q k^T scale + mask) v, becomes PyTorch's SDPA."""

from __future__ import annotations

from typing import Any

from torch import fx

from .nodes import ATTENTION, CAST, arguments, aten, before, calls, cast, only_user, replace, val

_PRODUCTS = (aten.matmul.default, aten.bmm.default)


def fuse_attention(graph: fx.Graph) -> None:
    for node in calls(graph, *_PRODUCTS):
        softmax = _sole_source(node.args[0])
        if not softmax or softmax.target is not aten.softmax.int:
            continue
        rank = val(softmax).ndim
        found = _scores(_sole_source(softmax.args[0]))
        if found and rank in (3, 4) and softmax.args[1] in (-1, rank - 1):
            _fuse(node, *found)


def _sole_source(node: Any) -> Any:
    """The node behind any casts, unless something else reads it too."""
    while isinstance(node, fx.Node) and only_user(node):
        if node.target is not CAST:
            return node
        node = node.args[0]
    return None


def _scores(node: Any) -> tuple[fx.Node, fx.Node, fx.Node | None, float] | None:
    """Return q, k^T, the mask and the scale."""
    mask, scale = None, 1.0
    if node and node.target is aten.add.Tensor and not node.kwargs:
        node, mask = _sole_source(node.args[0]), node.args[1]
        if not isinstance(mask, fx.Node):
            return None
    if node and node.target in (aten.mul.Tensor, aten.div.Tensor):
        if type(factor := node.args[1]) not in (int, float) or not factor:
            return None
        scale = factor if node.target is aten.mul.Tensor else 1 / factor
        node = _sole_source(node.args[0])
    if node and node.target in _PRODUCTS:
        return node.args[0], node.args[1], mask, scale
    if node and node.target is aten.baddbmm.default and (mask, scale) == (None, 1):
        given = arguments(node)
        if given["beta"] in (0, 1):
            mask = given["input"] if given["beta"] else None
            return given["batch1"], given["batch2"], mask, given["alpha"]
    return None


def _fuse(node: Any, q: fx.Node, keys: fx.Node, mask: fx.Node | None, scale: float) -> None:
    v, result = node.args[1], val(node)
    if scale <= 0 or any(val(each).shape[:-2] != result.shape[:-2] for each in (q, keys, v)):
        return
    if val(q).shape[-2] != result.shape[-2] or val(keys).shape[-1] != val(v).shape[-2]:
        return  # The mask broadcasts the scores.
    if {val(q).dtype, val(keys).dtype} != {result.dtype}:
        return

    def with_heads(each: fx.Node) -> fx.Node:
        """The fast kernels take four dimensions."""
        shape = [1] * (4 - val(each).ndim) + [*val(each).shape]
        return before(node, aten.reshape.default, cast(node, each, result.dtype), shape)

    k = before(node, aten.transpose.int, keys, -1, -2)
    operands = [each and with_heads(each) for each in (q, k, v, mask)]
    attended = before(node, ATTENTION, *operands, scale=float(scale))
    replace(node, before(node, aten.reshape.default, attended, list(result.shape)))
