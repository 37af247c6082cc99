"""Python numbers as run-time inputs, so that a scale that changes each step needs one graph.

While tracing, a `Symbol` stands in for each number. Arithmetic on it enters the graph. A
comparison, or any other use of its value, is recorded as a `Condition`: the graph then serves only
the numbers that give the same outcomes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TENSOR_ARITHMETIC = {prefix + name for name in (*_ARITHMETIC, "div") for prefix in ("", "r", "i")}
_TENSOR_MAKERS = (torch.tensor, torch.as_tensor)
_OTHER_METHODS = (  # noqa: SIM905
    "abs ceil complex divmod float floor floordiv format hash index int invert mod pos repr "
    "round str trunc and or xor lshift rshift rdivmod rfloordiv rmod rand ror rxor"
).split()


class Condition(NamedTuple):
    leaf: int
    comparison: str | None = None  # None stands for the value itself.
    other: float = 0

    def outcome(self, leaves: Sequence[Any]) -> str:
        value = leaves[self.leaf]
        if self.comparison:
            return repr(bool(getattr(operator, self.comparison)(value, self.other)))
        return repr(float(value) if isinstance(value, float) else value)


def as_tensor(number: float) -> torch.Tensor:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=dtype, device="cpu")


class Symbol:
    """A number computed from the call's `leaves`. It passes `isinstance` as its value would."""

    def __init__(
        self, value: Any, tensor: Any, leaves: set[int], log: set[Condition], derived: bool = False
    ) -> None:
        self._value, self._tensor, self._leaves, self._log = value, tensor, leaves, log
        self._derived = derived

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Having this lets a symbol past PyTorch's argument parser."""
        return _call(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._value, name)
        self._fix()
        return attribute

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def _fix(self) -> Any:
        self._log.update(map(Condition, self._leaves))
        return self._value

    def _compare(self, name: str, other: Any) -> Any:
        if self._derived or type(other) not in (int, float):
            return getattr(operator, name)(self._fix(), fixed(other))
        self._log.update(Condition(leaf, name, other) for leaf in self._leaves)
        return getattr(operator, name)(self._value, other)

    def _compute(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return function(self._beside(other), other)
        if type(other) is Symbol:
            value, tensor, leaves = other._value, other._tensor, self._leaves | other._leaves
        elif type(other) in (int, float):
            value, tensor, leaves = other, other, self._leaves
        else:
            return function(self._fix(), other)
        result = function(self._value, value)
        mine = self._tensor.double() if isinstance(result, float) else self._tensor
        return Symbol(result, function(mine, tensor), leaves, self._log, derived=True)

    def _beside(self, other: torch.Tensor) -> torch.Tensor:
        """The tensor that gives the same dtype and rounding with `other` as the number would."""
        dtype = torch.result_type(other, self._value)
        if other.ndim and other.is_floating_point():
            dtype = torch.promote_types(dtype, torch.float32)
        return self._tensor.to(dtype)


def _define_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Symbol, f"__{name}__", method)

    def on_value(name: str) -> Callable[..., Any]:
        return lambda self, *rest: getattr(self._fix(), f"__{name}__")(*map(fixed, rest))

    def arithmetic(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        return lambda self, other: self._compute(function, other)

    def swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda a, b: function(b, a)

    def comparison(name: str) -> Callable[..., Any]:
        return lambda self, other: self._compare(name, other)

    for name in _OTHER_METHODS:
        define(name, on_value(name))
    for name in _COMPARISONS:
        define(name, comparison(name))
    for name in _ARITHMETIC:
        define(name, arithmetic(getattr(operator, name)))
        define(f"r{name}", arithmetic(swapped(getattr(operator, name))))


_define_operators()


def fixed(value: Any) -> Any:
    """Replace a symbol by its value, which the graph is then specialised to."""
    return value._fix() if type(value) is Symbol else value


class SymbolsInOperators(TorchFunctionMode):
    """Also catches symbols where PyTorch does not look for them, as in `torch.tensor([t])`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(function, args, kwargs or {})


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "").strip("_")
    match args:
        case (torch.Tensor() as tensor, number) if (
            type(number) is Symbol and name in _TENSOR_ARITHMETIC and not kwargs
        ):
            return function(tensor, number._beside(tensor))
        case (size, number) if function is torch.full and type(number) is Symbol:
            return _call(torch.tensor, (number,), kwargs).expand(tree_map(fixed, size)).clone()
        case ([number],) if function in _TENSOR_MAKERS and type(number) is Symbol:
            return _call(function, (number,), kwargs)[None]
        case (number,) if function in _TENSOR_MAKERS and type(number) is Symbol:
            default = torch.get_default_dtype() if isinstance(number, float) else torch.int64
            device = kwargs.get("device") or torch.get_default_device()
            return number._tensor.to(device, kwargs.get("dtype") or default, copy=True)
    if _holds_symbol(args) or _holds_symbol(tuple(kwargs.values())):
        args, kwargs = tree_map(fixed, (args, kwargs))
    return function(*args, **kwargs)


def _holds_symbol(values: Any) -> bool:
    return any(
        type(value) is Symbol or (type(value) in (list, tuple) and _holds_symbol(value))
        for value in values
    )
