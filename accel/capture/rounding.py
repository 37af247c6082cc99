"""Which 16-bit results must be rounded as eager rounds them.

Builds and the check's reference compute a 16-bit model in fp32, since for activations that only
removes noise. But a timestep of 999 that is cast to bf16 is 1000, and its sine is another number.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from accel.capture.fakes import storage_of
from accel.guard.quantised import torchao_encoding

HALF_DTYPES = (torch.float16, torch.bfloat16)
_AUGMENTED = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__setitem__")
_DATA = vars(torch._C.TensorBase)["data"]
_CASTS = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16, Tensor.float: torch.float32}


def _keeps_rounding(
    dtype: torch.dtype, rank: int, operands: list[Tensor], working: Collection[torch.dtype]
) -> bool:
    """`working` has the 16-bit dtypes that the model as a whole computes in."""
    from_integers = bool(operands) and operands[0].dtype in (torch.int32, torch.int64)
    from_integers &= all(x.numel() <= operands[0].numel() for x in operands)  # Not a lookup.
    return dtype in HALF_DTYPES and (dtype not in working or rank <= 1 or from_integers)


def _rounded(values: Tensor) -> Tensor:
    """The same 16-bit values, by operators that round them also where they are computed in fp32."""
    limits, wide = torch.finfo(values.dtype), values.float()
    exponent = torch.frexp(wide).exponent.clamp(min=math.frexp(limits.tiny)[1])
    step = torch.exp2(exponent.double()) * (limits.eps / 2)
    nearest = ((wide / step).round() * step).float()
    return nearest.where(nearest.abs() <= limits.max, nearest * math.inf).to(values.dtype)


def with_rounding(
    function: Any, arguments: Any, result: Any, working: Collection[torch.dtype]
) -> Any:
    """A traced operator's result, rounded where that must not be lost."""
    if not isinstance(result, Tensor) or result.dtype not in HALF_DTYPES:
        return result
    operands = _tensors(arguments)
    if torch.is_autocast_enabled(result.device.type):
        working = {*working, torch.get_autocast_dtype(result.device.type)}
    if not _keeps_rounding(result.dtype, result.ndim, operands, working):
        return result
    if _is_in_place(function):
        return result.copy_(_rounded(result))
    is_view = any(storage_of(result) == storage_of(each) for each in operands)
    return result if is_view else _rounded(result)


class Widening(TorchFunctionMode):
    """Makes eager code compute in fp32, while each tensor still says the dtype that eager's has."""

    def __init__(self, working: Collection[torch.dtype]) -> None:
        super().__init__()
        self._working, self._dtypes = working, WeakTensorKeyDictionary()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") == "__get__":  # `weight.shape` need not copy it.
            result = function(*args)
            return self._dtype_of(args[0]) if isinstance(result, torch.dtype) else result
        if _moves_bits(function, args):
            return function(*args)
        arguments = args, kwargs or {}
        wide_args, wide_kwargs = tree_map(_widen, arguments)
        result = (Tensor.float if function in _CASTS else function)(*wide_args, **wide_kwargs)
        if _is_in_place(function) and torch.is_tensor(args[0] if args else None):
            return result if wide_args[0] is args[0] else args[0].copy_(wide_args[0])
        operands = _tensors(arguments)
        dtype = self._eager_dtype(function, arguments, operands)
        if isinstance(result, Tensor) and _widen(result.dtype) == torch.float32:
            if _keeps_rounding(dtype, result.ndim, operands, self._working):
                return result.to(dtype)
            is_cast = any(result is x and self._dtype_of(x) != dtype for x in operands)
            result = result.clone() if is_cast else _widen(result)
        if dtype in HALF_DTYPES:
            self._dtypes.update({x: dtype for x in _tensors(result) if x.dtype == torch.float32})
        return result

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self._dtypes.get(tensor, tensor.dtype)

    def _eager_dtype(self, function: Any, arguments: Any, operands: list[Tensor]) -> Any:
        named = [each for each in tree_leaves(arguments) if isinstance(each, torch.dtype)]
        if named or function in _CASTS:
            return named[0] if named else _CASTS[function]
        if function in (Tensor.to, Tensor.type_as):
            return self._dtype_of(operands[-1])
        floats = [each for each in operands if each.is_floating_point()]
        dtypes = set(map(self._dtype_of, [each for each in floats if each.ndim] or floats))
        return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _moves_bits(function: Any, args: Any) -> bool:
    """As GGUF's decoders read scales from bytes, and layerwise casting sets `weight.data`."""
    if function is Tensor.view:
        return args[0].dtype == torch.uint8 and isinstance(args[-1], torch.dtype)
    return getattr(function, "__self__", None) is _DATA


def _is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        if type(value) is not Tensor and (encoding := torchao_encoding(value)):
            value = encoding.decode()
        return value.float() if value.dtype in HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value
