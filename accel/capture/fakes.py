"""Works out operators' results without their values, once for each kind of call.

So a model's equal blocks cost little more to trace than one of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from accel.sizes import SYMBOLIC

_CONVOLUTIONS = ("aten.conv1d", "aten.conv2d", "aten.conv3d", "aten.conv_", "aten.convolution")
storage_of = torch._C._storage_address  # type: ignore[attr-defined]
_set_excluded = torch._C._SetExcludeDispatchKeyGuard  # type: ignore[attr-defined]


class _Result(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    offset: int | torch.SymInt = 0
    source: int | None = None  # The operand whose memory it shares.
    is_source: bool = False


class Fakes:
    """With a `ShapeEnv`, sizes may be symbols."""

    def __init__(self, symbols: ShapeEnv | None) -> None:
        self.mode, self._symbols = FakeTensorMode(shape_env=symbols), symbols
        self._known: dict[Any, _Result | Sequence[_Result]] = {}

    def like(self, real: Tensor, shape: Sequence[Any], strides: Sequence[int] | None) -> Tensor:
        with torch._C._DisableTorchDispatch():
            meta = torch.empty(shape, dtype=real.dtype, device="meta")
            if strides:
                meta = meta.new_empty_strided(shape, strides)
            return FakeTensor(self.mode, meta, real.device)

    def compute(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Composite operators split into their parts at the autograd key, as they do in eager."""
        with _set_excluded(torch._C.DispatchKey.AutogradFunctionality, False):
            if self._symbols is None:
                return operator(*args, **kwargs)
            with enable_python_dispatcher():
                if not (is_convolution(operator) and _has_fixed_channels(*args[:2])):
                    return operator(*args, **kwargs)
                # PyTorch picks a routine by size, which is no reason to rule out other sizes.
                with self._symbols.suppress_guards():
                    result = operator(*args, **kwargs)
                torch._check(all(size > 0 for size in result.shape))
                return result

    def result(self, operator: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        """`operands` are the tensors among the arguments."""
        if not all(map(_is_plain, operands)):
            return self.compute(operator, args, kwargs)
        sharing = [*map(storage_of, operands)]
        key = operator, kind_of(args), kind_of([*kwargs.items()]), *map(sharing.index, sharing)
        if (known := self._known.get(key)) is not None:
            with torch._C._DisableTorchDispatch():
                if isinstance(known, _Result):
                    return self._make(known, operands)
                return type(known)(self._make(each, operands) for each in known)  # type: ignore[call-arg]
        result = self.compute(operator, args, kwargs)
        if _is_plain(result):
            self._known[key] = _describe(result, operands)
        elif type(result) in (list, tuple) and all(map(_is_plain, result)):
            self._known[key] = type(result)(_describe(each, operands) for each in result)
        return result

    def _make(self, result: _Result, operands: list[Tensor]) -> Tensor:
        shape, strides, dtype, device, offset, source, is_source = result
        if source is not None and is_source:
            return operands[source]
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if source is not None:
            offset = offset + operands[source].storage_offset()
            meta.set_(operands[source].untyped_storage(), offset, shape, strides)
        return FakeTensor(self.mode, meta, device)


def is_convolution(operator: Any) -> bool:
    return str(operator).startswith(_CONVOLUTIONS)


def _has_fixed_channels(x: Tensor, weight: Tensor) -> bool:
    return x.ndim == weight.ndim and all(type(size) is int for size in (x.shape[1], *weight.shape))


def _is_plain(value: Any) -> bool:
    """A fake tensor of one number may know its value."""
    is_fake = type(value) is FakeTensor and value.constant is None
    return is_fake and value.layout is torch.strided and not (value.is_conj() or value.is_neg())


def kind_of(value: Any) -> Any:
    """An operator gives the same kind of result for arguments of the same kind."""
    if isinstance(value, FakeTensor):
        layout = value.shape, value.stride()
        is_open = value._has_symbolic_sizes_strides
        return kind_of(layout) if is_open else layout, value.dtype, value.fake_device
    if isinstance(value, SYMBOLIC):
        return type(value), value.node.expr
    if isinstance(value, list | tuple):
        return tuple(map(kind_of, value))
    return type(value), value  # 1, 1.0 and True are equal, but give other dtypes.


def _describe(result: Any, operands: list[Tensor]) -> _Result:
    described = _Result(result.shape, result.stride(), result.dtype, result.fake_device)
    sharers = [n for n, each in enumerate(operands) if storage_of(each) == storage_of(result)]
    if not sharers:
        return described
    source = next((n for n in sharers if operands[n] is result), sharers[0])
    offset = result.storage_offset() - operands[source].storage_offset()
    return described._replace(offset=offset, source=source, is_source=operands[source] is result)
