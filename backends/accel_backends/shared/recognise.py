"""Find the operators that models spell out in simpler ones: RMSNorm, GELU and attention."""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from .matching import ADD, MUL, match
from .nodes import ATTENTION, CAST, arguments, aten, before, calls, cast, only_user, replace, val

_MEAN_SQUARE = ("aten.mean.dim", ("aten.pow.Tensor_Scalar", "x", 2), "axes", True)
_RMS_NORM = (MUL, "x", ("aten.rsqrt.default", (ADD, _MEAN_SQUARE, "epsilon")))
_CUBIC = (ADD, "x", (MUL, ("aten.pow.Tensor_Scalar", "x", 3), 0.044715))
_TANH = ("aten.tanh.default", (MUL, _CUBIC, math.sqrt(2 / math.pi)))
_GELU = (MUL, (MUL, "x", 0.5), (ADD, _TANH, 1))
_PRODUCTS = (aten.matmul.default, aten.bmm.default)


def recognise(graph: fx.Graph) -> None:
    for node in calls(graph, aten.mul.Tensor, *_PRODUCTS):
        if val(node).is_floating_point():
            found = _attention(node) if node.target in _PRODUCTS else _rms_norm(node) or _gelu(node)
            if found:
                replace(node, found)


def _rms_norm(node: fx.Node) -> fx.Node | None:
    found, result = match(_RMS_NORM, node), val(node)
    if not found or not result.ndim or found["axes"] not in ([-1], [result.ndim - 1]):
        return None
    if not isinstance(found["epsilon"], int | float):
        return None
    x = cast(node, found["x"], result.dtype)
    return before(node, aten.rms_norm.default, x, [result.shape[-1]], None, found["epsilon"])


def _gelu(node: fx.Node) -> fx.Node | None:
    if not (found := match(_GELU, node)):
        return None
    x = cast(node, found["x"], val(node).dtype)
    return before(node, aten.gelu.default, x, approximate="tanh")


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


def _attention(node: Any) -> fx.Node | None:
    """softmax(q k^T scale + mask) v"""
    softmax, v, result = _sole_source(node.args[0]), node.args[1], val(node)
    if not softmax or softmax.target is not aten.softmax.int:
        return None
    rank, found = val(softmax).ndim, _scores(_sole_source(softmax.args[0]))
    if not found or rank not in (3, 4) or softmax.args[1] not in (-1, rank - 1):
        return None
    q, keys, mask, scale = found
    if scale <= 0 or any(val(each).shape[:-2] != result.shape[:-2] for each in (q, keys, v)):
        return None
    if val(q).shape[-2] != result.shape[-2] or val(keys).shape[-1] != val(v).shape[-2]:
        return None  # The mask broadcasts the scores.
    if {val(q).dtype, val(keys).dtype} != {result.dtype}:
        return None

    def with_heads(each: fx.Node) -> fx.Node:
        """The fast kernels take four dimensions."""
        shape = [1] * (4 - val(each).ndim) + [*val(each).shape]
        return before(node, aten.reshape.default, cast(node, each, result.dtype), shape)

    k = before(node, aten.transpose.int, keys, -1, -2)
    operands = [each and with_heads(each) for each in (q, k, v, mask)]
    attended = before(node, ATTENTION, *operands, scale=float(scale))
    return before(node, aten.reshape.default, attended, list(result.shape))
