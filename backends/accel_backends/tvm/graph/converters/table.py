"""What a converter is given, and the table that names the operators it converts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..ir import Emitter, Node, Shape


@dataclass(frozen=True)
class Call:
    """One use of an operator: its arguments by their schema's names, and its result's type."""

    emit: Emitter
    target: Callable[..., Any]
    named: dict[str, Any]
    shape: Shape
    dtype: str

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    @property
    def x(self) -> Node:
        return next(iter(self.named.values()))


Converter = Callable[[Call], Node | None]


class Table(dict[str, Converter]):
    def converts(self, *names: str, any_dtype: bool = False) -> Callable[[Converter], Converter]:
        def register(converter: Converter) -> Converter:
            def floats_only(call: Call) -> Node | None:
                return converter(call) if call.dtype == "float32" else None

            self.update(dict.fromkeys(names, converter if any_dtype else floats_only))
            return converter

        return register
