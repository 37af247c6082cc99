"""A copy between any two layouts and float dtypes, one value a thread."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...runtime.layout import ceil_div
from ...tir.builder import when
from .launch import Launch
from .thread import Thread, divide


@dataclass(frozen=True)
class Copy:
    rank: int
    threads: int = 256

    def emit(self, thread: Thread) -> None:
        n, source, target = (
            vars(thread.sizes),
            thread.tensors["x"].start,
            thread.tensors["out"].start,
        )
        with when(thread.in_grid < n["items"]):
            rest = thread.in_grid
            for axis in reversed(range(self.rank)):
                rest, at = divide(rest, n[f"size{axis}"]) if axis else (0, rest)
                source, target = source + at * n[f"from{axis}"], target + at * n[f"to{axis}"]
            target.store(source.load())


def copy(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int], dtypes: Sequence[str]
) -> Launch:
    """`source` and `target` are strides. Neighbouring threads differ in the last axis."""
    kernel, sizes = Copy(len(shape)), {"items": math.prod(shape)}
    for name, values in (("size", shape), ("from", source), ("to", target)):
        sizes |= {f"{name}{axis}": value for axis, value in enumerate(values)}
    tensors = dict(zip(("x", "out"), dtypes, strict=True))
    return Launch(kernel, tensors, tuple(shape), sizes, ceil_div(sizes["items"], kernel.threads))
