"""What a converter is given, and the table that names the operators it converts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..ir import Emitter, Node, Shape


@dataclass(frozen=True)
class Call:
    """One use of an operator: its arguments by their schema's names, and its results' types."""

    emit: Emitter
    named: dict[str, Any]
    shapes: list[Shape]
    dtype: str

    def __getitem__(self, name: str) -> Any:
        return self.named[name]

    @property
    def x(self) -> Node:
        return next(iter(self.named.values()))

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def axis(self, name: str = "dim") -> int:
        return self[name] % max(len(self.x.shape), 1)

    def filled(self, shape: Shape, value: float) -> Node:
        return self.emit("broadcast_to", self.emit.constant(value), shape=list(shape))


Converter = Callable[[Call], Node | list[Node] | None]


class Table(dict[str, Converter]):
    def converts(self, *names: str, any_dtype: bool = False) -> Callable[[Converter], Converter]:
        def register(converter: Converter) -> Converter:
            def floats_only(call: Call) -> Node | list[Node] | None:
                return converter(call) if call.dtype == "float32" else None

            self.update(dict.fromkeys(names, converter if any_dtype else floats_only))
            return converter

        return register
