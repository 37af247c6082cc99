"""Put channels last.

Each convolution and group norm is wrapped in a pair of permutations. The outer one then sinks
through the operators that do not mind the order of axes, until it cancels against an inner one.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch

from accel.sizes import always_equal

from ...runtime.layout import dense_strides, reshaped_strides
from ...tir.formula import OPERATORS, SWAP_PAIRS
from ..ir import Emitter, Function, Module, Node, rewrite
from ..state import BuildState
from .patterns import CONVOLUTIONS, with_rank

# The kernels, and the library's versions of these, take only channels last.
REORDERED = (*CONVOLUTIONS, "nn.group_norm", "image.resize2d")


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _last(rank: int) -> list[int]:
    """The order of axes that puts channels last."""
    return [0, *range(2, rank), 1]


def _stored_order(args: Sequence[Node]) -> list[int] | None:
    """The order of axes that undoes the first permutation among `args`."""
    permuted = (arg for arg in args if arg.op == "permute_dims" and not arg.fixed)
    return next((_inverse(arg.attrs["axes"]) for arg in permuted), None)


def _channels_last(emit: Emitter, node: Node, args: list[Node]) -> Node:
    rank = len(node.shape)
    order = _last(rank)
    changes = {
        "nn.conv2d": {"data_layout": "NHWC"},
        "nn.conv3d": {"data_layout": "NDHWC"},
        "image.resize2d": {"layout": "NHWC"},
        "nn.group_norm": {"channel_axis": rank - 1, "axes": list(range(1, rank - 1))},
    }[node.op]
    x, *weights = args
    if x.op == "nn.pad":  # It must stay next to a convolution, to be fused.
        x = _sink(emit, x, list(x.args), order)
    result = emit.like(node, [emit.permute(x, order), *weights], **changes)  # type: ignore[arg-type]
    return emit.permute(result, _inverse(order))


def _sink(emit: Emitter, node: Node, args: list[Node], order: list[int]) -> Node:
    def stored(arg: Node) -> Node:
        if not arg.shape:
            return arg
        return emit.permute(emit.reshape(arg, with_rank(arg.shape, len(order))), order)

    changes: dict[str, object] = {}
    if node.op == "concat":
        changes["axis"] = order.index(node.attrs["axis"])
    elif node.op == "strided_slice":
        changes["axes"] = [order.index(axis) for axis in node.attrs["axes"]]
    elif node.op == "nn.pad":
        widths = node.attrs["pad_width"]
        changes["pad_width"] = [widths[2 * axis + side] for axis in order for side in (0, 1)]
    return emit.permute(emit.like(node, list(map(stored, args)), **changes), _inverse(order))


def _is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in attrgetter(node.attrs["op"])(torch.ops).tags


def _library_as_stored(emit: Emitter, node: Node, args: list[Node]) -> Node | None:
    """PyTorch's operators keep their input's order of axes, so have the result stored in it too."""
    order = _stored_order([arg for arg in args if len(arg.shape) == len(node.shape)])
    # Three axes are more often a batch of matrices than of lines.
    if order != _last(len(node.shape)) or (len(order) < 4 and not _is_elementwise(node)):
        return None
    shape = tuple(node.shape[axis] for axis in order)
    stored = emit.packed("torch", args, node.attrs | {"axes": order}, shape, node.dtype)
    return emit.permute(stored, _inverse(order))


def _reshape_as_stored(emit: Emitter, node: Node, permuted: Node) -> Node | None:
    stored = permuted.args[0]
    strides = [dense_strides(stored.shape)[axis] for axis in permuted.attrs["axes"]]
    reshaped = reshaped_strides(permuted.shape, strides, node.shape)
    if reshaped is None:
        return _shuffle(emit, node, permuted)
    long_axes = [axis for axis, size in enumerate(node.shape) if size > 1]
    by_stride, order = sorted(long_axes, key=lambda axis: -reshaped[axis]), _last(len(node.shape))
    # An axis of one element can go anywhere. A lone frame must lie as the frames of a clip do.
    if by_stride == long_axes or by_stride != [axis for axis in order if axis in long_axes]:
        remaining = iter(by_stride)
        order = [next(remaining) if size > 1 else axis for axis, size in enumerate(node.shape)]
    return emit.permute(emit.reshape(stored, [node.shape[axis] for axis in order]), _inverse(order))


def _shuffle(emit: Emitter, node: Node, permuted: Node) -> Node | None:
    """A pixel shuffle takes a copy in any case, which may as well keep channels last."""
    keeps_channels = node.shape[:2] == permuted.shape[:2] and permuted.attrs["axes"][1] > 1
    if not keeps_channels or not 3 < len(node.shape) < len(permuted.shape) or None in node.users:
        return None
    order, last = _last(len(node.shape)), emit.permute(permuted, _last(len(permuted.shape)))
    return emit.permute(emit.reshape(last, [node.shape[axis] for axis in order]), _inverse(order))


def _along_last_axis(emit: Emitter, node: Node, args: list[Node]) -> Node | None:
    order = _stored_order(args[:1])
    if not order or order[-1] != len(order) - 1:
        return None
    stored = emit.permute(args[0], order)
    if node.op == SWAP_PAIRS:
        return emit.permute(emit.packed(SWAP_PAIRS, [stored], {}, stored.shape), _inverse(order))
    return emit.permute(emit.like(node, [stored, *args[1:]]), _inverse(order))


def _rule(emit: Emitter, node: Node) -> Node | None:
    args = [emit[arg] for arg in node.args]
    if node.op in REORDERED:
        return _channels_last(emit, node, args)
    if node.op == "permute_dims":
        return emit.permute(args[0], node.attrs["axes"])
    if node.op == "reshape":
        sunk = _reshape_as_stored(emit, node, args[0]) if _stored_order(args) else None
        return sunk or emit.reshape(args[0], node.shape)
    if node.op == "torch":
        return _library_as_stored(emit, node, args) if len(node.shape) > 2 else None
    if node.op in (SWAP_PAIRS, "nn.layer_norm", "nn.rms_norm"):
        return _along_last_axis(emit, node, args)
    if node.op in OPERATORS:
        order = _stored_order([arg for arg in args if always_equal(arg.shape, node.shape)])
    else:
        order = _stored_order(args) if node.op in ("concat", "strided_slice", "nn.pad") else None
    return _sink(emit, node, args, order) if order else None


def run(module: Module, state: BuildState) -> Module:
    return rewrite(Function(module), _rule)
