"""The FLOPs of PyTorch's products, convolutions and attention: two for each multiply-add.

Other operators count as none. PyTorch's own counters know neither attention on a CPU, nor grouped
products, nor the operators that compilers call.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Shape = Sequence[int]
Shapes = Sequence[Shape]
Formula = Callable[[Shapes, Sequence[Any]], int]


def _product(first: int) -> Formula:
    return lambda shapes, _: 2 * math.prod(shapes[first]) * shapes[first + 1][-1]


def _with_a_vector(first: int) -> Formula:
    return lambda shapes, _: 2 * math.prod(shapes[first])


def _linear(weight: int) -> Formula:
    return lambda shapes, _: 2 * math.prod(shapes[0]) * _outputs(shapes[weight])


def _outputs(weight: Shape) -> int:
    return 1 if len(weight) == 1 else weight[0]


def _grouped_product(shapes: Shapes, _: Sequence[Any]) -> int:
    """An operand with two axes is shared out among the groups."""
    left, right = shapes[:2]
    return 2 * math.prod(left[-len(right) :]) * right[-1]


def _through(x: Shape, *weights: Shape) -> int:
    """Each row meets each of the matrices once."""
    return 2 * math.prod(x[:-1]) * sum(math.prod(each) for each in weights if len(each) > 1)


def _recurrence(shapes: Sequence[Any], values: Sequence[Any]) -> int:
    *_, weights = (each for each in shapes if isinstance(each, list))
    return _through(shapes[0], *weights)


def _convolution(x: Shape, weight: Shape, padding: list, stride: list, dilation: list) -> int:
    batch, _, *sizes = x
    # A list of one number holds for every axis.
    settings = (each * len(sizes) for each in (padding, stride, dilation))
    pixels = math.prod(
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, pad, step, gap in zip(sizes, weight[2:], *settings, strict=False)
    )
    return 2 * batch * pixels * math.prod(weight)


def _aten_convolution(shapes: Shapes, values: Sequence[Any]) -> int:
    (x, weight), (stride, padding, dilation, is_transposed) = shapes[:2], values[3:7]
    if is_transposed:  # Each input pixel meets each weight.
        return 2 * x[0] * math.prod(x[2:]) * math.prod(weight)
    return _convolution(x, weight, padding, stride, dilation)


def _onednn_convolution(x: int) -> Formula:
    def flops(shapes: Shapes, values: Sequence[Any]) -> int:
        at = 3 if values[3] else 4  # One that adds a residual has one more tensor.
        return _convolution(shapes[x], shapes[at - 2], *values[at : at + 3])

    return flops


def _onednn_linear(shapes: Shapes, values: Sequence[Any]) -> int:
    adds_a_residual = len(shapes) == 5  # Which comes before the weight.
    return _linear(2 if adds_a_residual else 1)(shapes, values)


def _attention(shapes: Shapes, _: Sequence[Any]) -> int:
    query, key, value = shapes[:3]
    heads = max(math.prod(query[:-2]), math.prod(key[:-2]))  # Either may be broadcast.
    return 2 * heads * query[-2] * key[-2] * (query[-1] + value[-1])


def _attention_layer(shapes: Shapes, values: Sequence[Any]) -> int:
    """With its four projections, which are square."""
    query, key = shapes[:2]
    return _attention(shapes, values) + 4 * (math.prod(query) + math.prod(key)) * query[-1]


def _encoder_layer(shapes: Shapes, values: Sequence[Any]) -> int:
    return _attention_layer([shapes[0]] * 3, values) + _through(shapes[0], shapes[14], shapes[16])


def _time_first_convolution(shapes: Shapes, values: Sequence[Any]) -> int:
    (steps, batch, _), weight = shapes[:2]
    padding = values[3] if len(values) > 3 else 0
    return 2 * (steps + 2 * padding - weight[0] + 1) * batch * math.prod(weight)


FORMULAS: dict[str, Formula] = {
    "aten::mm": _product(0),
    "aten::_int_mm": _product(0),
    "aten::bmm": _product(0),
    "aten::addmm": _product(1),
    "aten::baddbmm": _product(1),
    "aten::addbmm": _product(1),
    "aten::_addmm_activation": _product(1),
    "aten::_scaled_mm": _product(0),
    "aten::_grouped_mm": _grouped_product,
    "aten::_scaled_grouped_mm": _grouped_product,
    "transformers::grouped_mm_fallback": _grouped_product,
    "aten::mv": _with_a_vector(0),
    "aten::addmv": _with_a_vector(1),
    "aten::dot": _with_a_vector(0),
    "aten::vdot": _with_a_vector(0),
    "aten::linalg_vecdot": lambda shapes, _: 2 * math.prod(torch.broadcast_shapes(*shapes[:2])),
    "aten::cdist": lambda shapes, _: 2 * math.prod(shapes[0]) * shapes[1][-2],
    "aten::linear": _linear(1),
    "aten::_weight_int8pack_mm": _linear(1),
    "aten::_weight_int4pack_mm_for_cpu": _linear(1),
    "aten::bilinear": lambda shapes, _: _through(shapes[0], shapes[2]),
    "aten::lstm": _recurrence,
    "aten::gru": _recurrence,
    "aten::rnn_tanh": _recurrence,
    "aten::rnn_relu": _recurrence,
    "aten::mkldnn_rnn_layer": lambda shapes, _: _through(*shapes[:3]),
    "aten::conv_tbc": _time_first_convolution,
    "aten::convolution": _aten_convolution,
    "aten::_convolution": _aten_convolution,
    "aten::scaled_dot_product_attention": _attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten::_scaled_dot_product_flash_attention": _attention,
    "aten::_scaled_dot_product_efficient_attention": _attention,
    "aten::_scaled_dot_product_cudnn_attention": _attention,
    "aten::_native_multi_head_attention": _attention_layer,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
    "mkl::_mkl_linear": _linear(2),
    "mkldnn::_linear_pointwise": _onednn_linear,
    "mkldnn::_convolution_pointwise": _onednn_convolution(x=0),
    "mkldnn::_convolution_pointwise_": _onednn_convolution(x=1),
    # IPEX hides its weights, and passes their sizes.
    "torch_ipex::ipex_linear": lambda shapes, values: 2 * math.prod(shapes[0]) * values[4],
    "torch_ipex::convolution_forward": lambda shapes, values: _convolution(shapes[0], *values[4:8]),
}


def of_shapes(name: str, shapes: Shapes, values: Sequence[Any]) -> int:
    """Both list the operator's arguments: the shapes of the tensors, and the values of the rest."""
    try:
        return FORMULAS[name](shapes, values) if name in FORMULAS else 0
    except (IndexError, TypeError, ValueError):  # A nested or opaque tensor shows no shape.
        return 0


@functools.cache
def may_multiply(operator: Any) -> bool:
    """A quick test that spares most operators `of_call`."""
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    is_simple = operator.is_view or torch.Tag.pointwise in operator.tags
    return operator._schema.name in FORMULAS or (operator._can_decompose() and not is_simple)


def of_call(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Computes nothing. An operator such as `einsum` counts as those that PyTorch makes of it."""
    if operator._schema.name in FORMULAS:
        return _of_known(operator, args)
    with _keeping_symbols(args):
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        # One that needs values cannot run on meta tensors, and counts as far as it gets.
        with _Counter() as counter, contextlib.suppress(RuntimeError):
            if any(map(torch.is_tensor, tree_leaves(args))):
                operator.decompose(*args, **kwargs)
    return counter.total


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.total += of_call(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})


def _of_known(operator: Any, args: Sequence[Any]) -> int:
    def shape(value: Any) -> Any:
        if isinstance(value, list | tuple) and all(map(torch.is_tensor, value)):
            return list(map(shape, value))
        return tuple(value.shape) if torch.is_tensor(value) else ()

    return of_shapes(operator._schema.name, list(map(shape, args)), args)


@contextlib.contextmanager
def _keeping_symbols(args: Sequence[Any]) -> Iterator[None]:
    """In torch 2.16, an operator on plain meta tensors may fix a symbol at its value."""
    modes = (x.fake_mode for x in tree_leaves(args) if isinstance(x, FakeTensor))
    if mode := next((each for each in modes if each.shape_env), None):
        with mode, enable_python_dispatcher():
            yield
    else:
        yield


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
