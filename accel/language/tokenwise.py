"""Rules that say whether an ATen operator treats each token by itself.

The batch and the length are symbols, so a size that holds one marks an axis of tokens. Sizes alone
do not show a reshape that shuffles tokens with channels, so each tensor also has a `Layout`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# For each symbol, how far apart two of its neighbours lie along the axis that holds it.
Layout = dict[sympy.Symbol, sympy.Expr]

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
# These may make an axis of tokens, since they fill it with equal values.
_FILLS = {"expand", "repeat", "empty", "zeros", "ones", "full"}
# These mix along no axis that their results still have.
_HARMLESS = {
    *("alias", "clone", "copy", "detach", "lift_fresh", "_to_copy", "fill", "zero", "masked_fill"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "floor_divide", "stack", "bucketize"),
    *("t", "transpose", "permute", "squeeze", "unsqueeze", "view_as_real", "view_as_complex"),
    *("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "embedding", "complex", "polar"),
    *("native_layer_norm", "_fused_rms_norm", "native_group_norm", "_weight_int4pack_mm_for_cpu"),
    *("_prelu_kernel", "log_sigmoid_forward", "hardswish", "gelu", "leaky_relu"),
}
# These work along the axes that they are given, or else along all.
_ALONG = {
    *("sum", "mean", "prod", "var", "std", "var_mean", "std_mean", "logsumexp", "any", "all"),
    *("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "linalg_vector_norm", "norm"),
    *("median", "kthvalue", "sort", "topk", "cumsum", "cumprod", "cummax", "cummin"),
    *("_softmax", "_safe_softmax", "_log_softmax", "glu", "flip", "roll", "unfold"),
    *("select", "split", "split_with_sizes", "unbind", "cat", "select_scatter"),
    *("gather", "scatter", "scatter_add", "index_select", "index_add", "index_fill", "index_copy"),
    *("_fft_r2c", "_fft_c2r", "_fft_c2c"),
}
_NO_END = 2**62


def symbols(value: Any) -> set[sympy.Symbol]:
    """Those in any sizes or numbers within `value`."""
    found: set[sympy.Symbol] = set()
    for leaf in tree_leaves(value):
        for size in leaf.shape if isinstance(leaf, Tensor) else [leaf]:
            if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
                found |= size.node.expr.free_symbols
    return found


def completed(layout: Layout, tensor: Tensor, order: Sequence[sympy.Symbol]) -> Layout:
    """Symbols that are new lie in the given order, outermost in their axes."""
    plain: Layout = {}
    for size in _sizes(tensor):
        for symbol in filter(size.free_symbols.__contains__, order):
            plain[symbol] = size = size / symbol
    return plain | layout


def layout_after(
    operator: Any,
    args: tuple,
    kwargs: dict[str, Any],
    layouts: Sequence[Layout],
    results: Sequence[Tensor],
) -> Layout | None:
    """The results' layout, or None if a token's result may depend on its place or on others."""
    arguments = {argument.name: argument.default_value for argument in operator._schema.arguments}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    name = operator.overloadpacket.__name__.removesuffix("_").removeprefix("new_")
    layout = {symbol: step for each in layouts for symbol, step in each.items()}
    if operator.namespace != "aten" or not all(map(_holds_each_once, results)):
        return None
    if name in _FILLS:
        kept = layout if name in ("expand", "repeat") else {}
        is_even = not symbols(arguments.get("fill_value")) and _fills_whole_axes(results[0], kept)
        return kept if is_even else None
    if any(each.items() - layout.items() for each in layouts):
        return None
    # Batch norm also returns empty statistics.
    if any(symbols(result) != layout.keys() for result in results if _sizes(result) != [0]):
        return None
    if name in _RESHAPES:
        return _reshaped(layout, arguments["self"], results[0])
    axes = _mixed_axes(name, arguments)
    first = next(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    if axes is None or (first.ndim and any(symbols(first.shape[axis]) for axis in axes)):
        return None
    return layout


def _mixed_axes(name: str, given: dict[str, Any]) -> Iterable[int] | None:
    """The axes of its first tensor along which an operator moves values, or None if unknown."""
    if name == "slice":
        start, end, size = given["start"] or 0, given["end"], given["self"].shape[given["dim"]]
        is_whole = _expr(start) in (0, -_expr(size)) and _expr(given["step"]) == 1
        if is_whole and (end is None or _expr(end) == _expr(size) or _is_endless(end)):
            return ()
    numbers = [leaf for leaf in tree_leaves(given) if not isinstance(leaf, Tensor)]
    if symbols(numbers) and name != "native_group_norm":  # It is told its input's sizes.
        return None
    shape = next(leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)).shape
    if name == "gather" and any(  # A smaller index takes the first entries along its other axes.
        symbols(theirs) and _expr(theirs) != _expr(ours) and axis != given["dim"] % len(shape)
        for axis, (ours, theirs) in enumerate(zip(shape, given["index"].shape, strict=False))
    ):
        return None
    if name in _ALONG or name == "slice":
        axes = next((given[key] for key in ("dim", "dims", "dimension") if key in given), None)
        return [axes] if isinstance(axes, int) else axes or range(len(shape))
    if name in _HARMLESS or _is_pointwise(name):
        return ()
    match name:
        case "index_put" if given["values"].ndim == 0 and _is_one_mask(given["indices"]):
            return ()
        case "index" | "index_put":
            return [axis for axis, index in enumerate(given["indices"]) if index is not None]
        case "constant_pad_nd":
            return [-1 - n // 2 for n, amount in enumerate(given["pad"]) if amount]
        case "reflection_pad1d" | "replication_pad1d":
            return [-1]
        case "tril" | "triu" | "avg_pool2d" | "max_pool2d_with_indices":
            return -2, -1
        case "native_batch_norm" | "_native_batch_norm_legit_no_training":
            return range(len(shape)) if given.get("training") else [1]
        case "convolution":
            kernel = given["weight"].shape[2:]
            is_plain = not any(given["padding"]) and set(given["stride"]) == {1}
            return [1, *(2 + n for n, size in enumerate(kernel) if size > 1 or not is_plain)]
    return None


@functools.cache
def _is_pointwise(name: str) -> bool:
    """Not every form of an operator has the tag."""
    packet = getattr(torch.ops.aten, name, None)
    forms = [getattr(packet, form) for form in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in form.tags for form in forms)


def _fills_whole_axes(result: Tensor, kept: Layout) -> bool:
    return all(
        size == sympy.Mul(*new)
        for size in _sizes(result)
        if (new := size.free_symbols - kept.keys())
    )


def _reshaped(layout: Layout, before: Tensor, after: Tensor) -> Layout | None:
    """In row-major order, a reshape keeps the distance between neighbouring tokens."""
    result = {}
    for symbol, step in layout.items():
        size, inner = _axis_of(symbol, after)
        result[symbol] = step * _axis_of(symbol, before)[1] / inner
        if not (result[symbol].is_integer and (size / symbol / result[symbol]).is_integer):
            return None
    return result


def _axis_of(symbol: sympy.Symbol, tensor: Tensor) -> tuple[sympy.Expr, sympy.Expr]:
    """The size of the axis that holds a symbol, and that of all later axes together."""
    sizes = _sizes(tensor)
    axis = next(n for n, size in enumerate(sizes) if symbol in size.free_symbols)
    return sizes[axis], sympy.Mul(*sizes[axis + 1 :])


def _holds_each_once(tensor: Tensor) -> bool:
    count = math.prod(_sizes(tensor), start=sympy.Integer(1))
    return bool((count / sympy.Mul(*count.free_symbols)).is_Integer)


def _is_one_mask(indices: Sequence[Tensor | None]) -> bool:
    return [index.dtype for index in indices if index is not None] == [torch.bool]


def _is_endless(end: Any) -> bool:
    return isinstance(end, int) and end >= _NO_END


def _sizes(tensor: Tensor) -> list[sympy.Expr]:
    return list(map(_expr, tensor.shape))


def _expr(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
