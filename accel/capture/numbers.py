"""Python numbers as run-time inputs, so that a scale that changes each step needs one graph.

While tracing, a `Symbol` stands in for each number. Arithmetic on it enters the graph. A
comparison, or any other use of its value, is recorded as a condition: the graph then serves only
the numbers that give the same outcomes. So does arithmetic in which Python and PyTorch may differ.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

# ("leaf", position), a number, or an operator's name with its operands.
Expression = Any
Operate = Callable[[Any, Any, dict[str, Any]], Any]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TENSOR_ARITHMETIC = {prefix + name for name in (*_ARITHMETIC, "div") for prefix in ("", "r", "i")}
_TENSOR_MAKERS = (torch.tensor, torch.as_tensor)
_OTHER_METHODS = (  # noqa: SIM905
    "abs ceil complex divmod float floor floordiv format hash index int invert mod pos repr "
    "round str trunc and or xor lshift rshift rdivmod rfloordiv rmod rand ror rxor"
).split()
# Each call evaluates the conditions, and an expression can double with each operator.
_MOST_TERMS = 64
_KIND = "kind"


class NeedsValuesError(Exception):
    """The code tells a `Symbol` from the number that it stands for."""


def kind_of(number: Any) -> str | None:
    """None for one that no int64 or float64 tensor computes with as Python does."""
    if isinstance(number, float):
        return "float"
    return "int" if type(number) is int and -(2**63) <= number < 2**63 else None


def outcome(condition: Expression, leaves: Sequence[Any]) -> str:
    try:
        value = _evaluate(condition, leaves)
    except (ArithmeticError, TypeError) as error:
        return type(error).__name__
    return repr(value.item() if isinstance(value, np.generic) else value)


def branched_on(conditions: Sequence[Expression]) -> set[int]:
    """The positions of the leaves whose values choose the graph."""
    return {leaf for each in conditions if each[0] != _KIND for leaf in _leaves(each)}


def _leaves(expression: Expression) -> list[int]:
    if not isinstance(expression, list | tuple):
        return []
    name, *operands = expression
    return operands if name == "leaf" else [leaf for each in operands for leaf in _leaves(each)]


def _evaluate(expression: Expression, leaves: Sequence[Any]) -> Any:
    if not isinstance(expression, list | tuple):
        return expression
    name, *operands = expression
    if name == "leaf":
        return leaves[operands[0]]
    function = kind_of if name == _KIND else getattr(operator, name)
    return function(*(_evaluate(each, leaves) for each in operands))


def as_tensor(number: Any) -> torch.Tensor:
    dtype = torch.float64 if isinstance(number, float | np.floating) else torch.int64
    return torch.tensor(number, dtype=dtype, device="cpu")


class Symbol:
    """A number computed from the call's leaves. It passes `isinstance` as its value would."""

    def __init__(self, value: Any, tensor: Any, expression: Expression, log: set[Any]) -> None:
        self._value, self._tensor, self._expression, self._log = value, tensor, expression, log

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Having this lets a symbol past PyTorch's argument parser."""
        return call_with_symbols(lambda f, a, k: f(*a, **k), function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._value, name)
        self._fix()
        return attribute

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def _fix(self) -> Any:
        self._log.add(self._expression)
        return self._value

    def _compare(self, name: str, other: Any) -> Any:
        if type(other) not in (int, float, Symbol):
            return getattr(operator, name)(self._fix(), other)
        value, _, expression = _parts(other)
        self._log.add((name, self._expression, expression))
        return getattr(operator, name)(self._value, value)

    def _compute(self, name: str, swapped: bool, other: Any) -> Any:
        def ordered(mine: Any, theirs: Any) -> tuple[Any, Any]:
            return (theirs, mine) if swapped else (mine, theirs)

        function = getattr(operator, name)
        if isinstance(other, torch.Tensor):
            return self._with_tensor(name, other, lambda x, n: function(*ordered(n, x)))
        value, tensor, expression = _parts(other)
        expression = (name, *ordered(self._expression, expression))
        if not (kind_of(self._value) and kind_of(value)) or _terms(expression) > _MOST_TERMS:
            return function(*ordered(self._fix(), fixed(other)))
        is_safe = name in ("add", "sub", "mul") and isinstance(self._value + value, float)
        if not is_safe:  # It may raise, overflow int64, or change type as `2 ** -1` does.
            self._log.add((_KIND, expression))
        result = function(*ordered(self._value, value))
        if not kind_of(result):
            self._log.add(expression)
            return result
        mine = self._tensor.double() if isinstance(result, float) else self._tensor
        return Symbol(result, function(*ordered(mine, tensor)), expression, self._log)

    def _with_tensor(self, name: str, other: torch.Tensor, apply: Callable[..., Any]) -> Any:
        """`apply(other, number)`, with the dtype and the rounding that the number would give."""
        dtype = torch.result_type(other, self._value)
        if not dtype.is_floating_point and not dtype.is_complex:
            if "div" in name:
                dtype = torch.get_default_dtype()
            elif "pow" in name or not self._fits(dtype):
                return apply(other, self._fix())
            return apply(other, self._tensor.to(dtype))
        number = self._tensor.to(torch.promote_types(dtype, torch.float32))
        result = apply(other, number)
        return result if result.dtype == dtype else result.to(dtype)

    def _fits(self, dtype: torch.dtype) -> bool:
        if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
            return True
        if dtype == torch.int64 and type(self._value) is int:
            return True
        limits = torch.iinfo(dtype)
        return bool(self._compare("ge", limits.min) and self._compare("le", limits.max))

    def _as(self, dtype: torch.dtype | None, device: Any) -> torch.Tensor | None:
        """As `torch.tensor` makes it, or None if that may raise."""
        if isinstance(self._value, np.generic):
            dtype = dtype or getattr(torch, self._value.dtype.name)
        dtype = dtype or (torch.get_default_dtype() if isinstance(self, float) else torch.int64)
        if not self._fits(dtype):
            return None
        return self._tensor.to(device or torch.get_default_device(), dtype, copy=True)


def _parts(number: Any) -> tuple[Any, Any, Expression]:
    if type(number) is Symbol:
        return number._value, number._tensor, number._expression
    return number, number, float(number) if isinstance(number, float) else number


def _terms(expression: Expression) -> int:
    return len(tree_leaves(expression))


def _define_operators() -> None:
    def define(name: str, method: Any, *first: object) -> None:
        setattr(Symbol, f"__{name}__", functools.partialmethod(method, *first))

    def on_value(self: Symbol, name: str, *rest: object) -> Any:
        return getattr(self._fix(), f"__{name}__")(*map(fixed, rest))

    for name in _OTHER_METHODS:
        define(name, on_value, name)
    for name in _COMPARISONS:
        define(name, Symbol._compare, name)
    for name in _ARITHMETIC:
        define(name, Symbol._compute, name, False)
        define(f"r{name}", Symbol._compute, name, True)


_define_operators()


def value_of(number: Any) -> Any:
    """A symbol's value in this call. The graph is not specialised to it."""
    return _parts(number)[0]


def fixed(value: Any) -> Any:
    """Replace a symbol by its value, which the graph is then specialised to."""
    return value._fix() if type(value) is Symbol else value


def call_with_symbols(operate: Operate, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Also catches symbols where PyTorch does not look for them, as in `torch.tensor([t])`."""
    if not (_holds_symbol(args) or _holds_symbol(kwargs.values())):
        return operate(function, args, kwargs)
    return operate(_call, (function, args, kwargs), {})


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, made = getattr(function, "__name__", "").strip("_"), None
    kind = kwargs.get("dtype"), kwargs.get("device")
    match args:
        case (torch.Tensor() as tensor, number) if (
            type(number) is Symbol and name in _TENSOR_ARITHMETIC and not kwargs
        ):
            return number._with_tensor(name, tensor, function)
        case (size, number) if function is torch.full and type(number) is Symbol:
            if not isinstance(number, np.generic) and (made := number._as(*kind)) is not None:
                made = made.expand(tree_map(fixed, size)).clone()
        case ([number],) if function in _TENSOR_MAKERS and type(number) is Symbol:
            made = made[None] if (made := number._as(*kind)) is not None else None
        case (number,) if function in _TENSOR_MAKERS and type(number) is Symbol:
            made = number._as(*kind)
    if made is not None:
        return made
    args, kwargs = tree_map(fixed, (args, kwargs))
    return function(*args, **kwargs)


def _holds_symbol(values: Any) -> bool:
    return any(
        type(value) is Symbol or (type(value) in (list, tuple) and _holds_symbol(value))
        for value in values
    )
