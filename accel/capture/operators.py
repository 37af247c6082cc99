"""Stands between traced code and PyTorch's operators, for what a trace would lose or get wrong."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from accel.capture.captures import REQUIRES_GRAD
from accel.capture.graphs import CHANGES_A_TENSOR
from accel.capture.numbers import call_with_symbols
from accel.capture.observer import Observer
from accel.capture.rounding import HALF_DTYPES, with_rounding
from accel.errors import UnsupportedError
from accel.guard.reads import Reads

_READ_DATA, _WRITE_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_ASSERTIONS = ("_assert", "_assert_async")
# On a fake tensor these give an answer, but not the real tensor's.
_UNKNOWABLE = frozenset(
    {"__repr__", "__format__", "data_ptr", "storage", "storage_offset", "untyped_storage"}
    | {"const_data_ptr", "is_set_to", "is_shared", "is_pinned", "is_inference"}
)
# So do these, but PyTorch reads them too, so they count only once a line has named them.
_UNKNOWABLE_IF_NAMED = frozenset(
    {"grad", "grad_fn", "is_leaf", "_base", "_is_view", "_version", "is_conj", "is_neg"}
)
_FROM_DATA = ("tensor", "as_tensor", "new_tensor")
_RECORDS_GRADIENTS = "it turns gradients on"


@dataclass(frozen=True)
class StandIns:
    """Maps between real tensors and the fake ones that a trace uses. The keys are `id`s."""

    traced: Mapping[int, Tensor] = field(default_factory=dict)  # Real to fake, for held tensors.
    real: Mapping[int, Tensor] = field(default_factory=dict)  # Fake to real, for graph inputs.


class Operators(TorchFunctionMode):
    def __init__(
        self,
        stand_ins: StandIns,
        observer: Observer | None,
        working: Collection[torch.dtype] = (),
    ) -> None:
        super().__init__()
        self._observer, self._working = observer, working
        self._stand_ins, self._reals = stand_ins.traced, stand_ins.real
        self._records_gradients = torch.is_grad_enabled()
        self.assertions: list[Tensor] = []  # Each must be true, or eager would raise.
        self.unexpected: dict[int, Tensor] = {}  # Real tensors with no stand-in.
        self._checked: Any = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", name)
        if self._observer and (_holds_real(args) or _holds_real(kwargs.values())):
            args, kwargs = tree_map_only(Tensor, self.stand_in, (args, kwargs))
        if function == _READ_DATA:  # A trace would lose track of the tensor that this gives.
            function = Tensor.detach
        elif function == _WRITE_DATA:
            self._refuse(CHANGES_A_TENSOR)
        elif name in ("requires_grad", "requires_grad_") and self._observer:
            return self._requires_grad(self._observer, function, args, kwargs)
        elif name in _UNKNOWABLE or (name in _UNKNOWABLE_IF_NAMED and self._is_named(name)):
            self._refuse(f"it reads a tensor's {name.strip('_')}, which a trace cannot know")
        elif name.partition(".")[0] in _ASSERTIONS and isinstance(args[0], Tensor):
            self.assertions.append(self._run(Tensor.all, args[:1], {}))
            return None
        elif name == "_is_all_true":  # `torch._check_tensor_all` reads this at once.
            self._checked = self._run(Tensor.all, args, {})
            return self._checked
        elif name == "item" and args[0] is self._checked:
            self.assertions.append(args[0])
            return True
        elif name in _FROM_DATA:  # torch 2.16 tells no mode of a tensor made from a NumPy scalar.
            args = [np.asarray(each) if isinstance(each, np.generic) else each for each in args]
        result = self._run(function, args, kwargs)
        if self._observer and isinstance(result, Tensor):
            with torch._C.DisableTorchFunction():
                is_half, requires_grad = result.dtype in HALF_DTYPES, result.requires_grad
            if requires_grad or (torch.is_grad_enabled() and not self._records_gradients):
                self._refuse(_RECORDS_GRADIENTS)
            if is_half:
                rounding = function, (args, kwargs), result, self._working
                return self._observer.operate(with_rounding, rounding, {})
        return result

    def _is_named(self, name: str) -> bool:
        return self._observer is not None and name in self._observer.follower.reads.attributes

    def _requires_grad(self, observer: Observer, function: Any, args: Any, kwargs: Any) -> Any:
        """No fake tensor requires gradients, so this answers for the real one."""
        tensor, values = args[0], [*args[1:], *kwargs.values()]
        with torch._C.DisableTorchFunction():
            base = tensor if tensor._base is None else tensor._base
            real = self._reals.get(id(base), base).requires_grad
        observer.note(Reads(attributes={REQUIRES_GRAD}))
        if function.__name__ == "__get__":
            return real
        if all(values) != real:
            self._refuse(_RECORDS_GRADIENTS if all(values) else CHANGES_A_TENSOR)
        return tensor

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not _is_real(tensor):
            return tensor
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        self.unexpected[id(tensor)] = tensor
        with torch._C.DisableTorchFunction():
            layout = tensor.shape, tensor.stride()
            kind = dict(dtype=tensor.dtype, device=tensor.device)
        return self._run(torch.empty_strided, layout, kind)

    def _run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        operate = self._observer.operate if self._observer else _operate
        return call_with_symbols(operate, function, args, kwargs)

    def _refuse(self, reason: str) -> NoReturn:
        if self._observer:
            self._observer.stop(UnsupportedError(reason))
        raise UnsupportedError(reason)


def _operate(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _is_real(value: object) -> bool:
    cls = type(value)
    # `vmap` wraps a fake tensor in what looks like a plain one.
    return cls is not FakeTensor and issubclass(cls, Tensor) and not is_fake(value)


def _holds_real(values: Any) -> bool:
    return any(
        _is_real(value) or (type(value) in (list, tuple) and _holds_real(value)) for value in values
    )
