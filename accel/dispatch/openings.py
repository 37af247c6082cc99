"""When a form of call has had enough sizes to be worth a trace that leaves them open."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from accel.capture.captures import Capture

Shapes = Sequence[Sequence[int]]
# Such a trace and its build take as long as several of one size, and are checked against eager.
# So a large model or a large call waits for more sizes.
_LEAST_SIZES, _WEIGHTS_FOR_EACH_MORE, _FLOPS_FOR_EACH_MORE = 2, 250, 2 * 10**11
# A size that an open capture has served counts this many times, since it shows that they pay.
_SERVED = 4
_REMEMBERED = 8


@dataclass
class Openings:
    """For one form of call. Each open capture serves the sizes for which its conditions hold."""

    captures: list[Capture] = field(default_factory=list)
    is_refused: bool = False
    _seen: deque[Shapes] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    _credit: int = 0
    _tries: int = 0
    _flops: int = 0  # Of the latest size.

    def note(self, shapes: Shapes, capture: Capture) -> None:
        if shapes not in self._seen:
            self._seen.append(shapes)
            self._credit += _SERVED if capture.opening else 1
            self._flops = capture.flops

    def axes_to_open(self, shapes: Shapes, weights: int) -> list[list[tuple[int, int]]]:
        """None yet, or else each size that has varied, as the tensors' axes that have shared it."""
        more = weights // _WEIGHTS_FOR_EACH_MORE + self._flops // _FLOPS_FOR_EACH_MORE
        price = (_LEAST_SIZES + more) * 2**self._tries
        if self.is_refused or self._credit < price:
            return []
        by_history: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for number, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                history = size, *(each[number][axis] for each in self._seen)
                if size > 1 and len({*history}) > 1:  # 0 and 1 broadcast, so they are special.
                    by_history.setdefault(history, []).append((number, axis))
        if by_history:
            self._credit, self._tries = 0, self._tries + 1
        return list(by_history.values())
