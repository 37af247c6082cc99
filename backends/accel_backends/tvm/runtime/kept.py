"""The results of a plan's stages, kept for as long as calls bring the same inputs.

A tensor can be edited in ways that leave no trace, as through NumPy. So each input is compared,
bit for bit, with a copy.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .dtypes import torch_dtype
from .plan import Plan, Stage

# Some pipelines call with the prompt and the negative prompt in turn, which may differ in length.
MOST_RESULTS = MOST_BUILDS = 2


@functools.cache
def _memcmp() -> Callable[[int, int, int], int]:
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return kind(("memcmp", ctypes.CDLL(None)))


@dataclass(eq=False)
class _Result:
    """Copies of a stage's inputs, and the values that it gave, by their buffers' numbers."""

    inputs: dict[int, torch.Tensor]
    values: dict[int, torch.Tensor]

    def is_for(self, tensors: dict[int, torch.Tensor]) -> bool:
        return all(
            not _memcmp()(copy.data_ptr(), tensors[number].data_ptr(), copy.nbytes)
            for number, copy in self.inputs.items()
        )


class KeptResults:
    """Those of one build. Its calls must take turns."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # For each stage, the most recently used last.
        self._results: list[list[_Result]] = [[] for _ in plan.stages]
        self._pending: dict[int, _Result] = {}

    def begin_call(self, tensors: dict[int, torch.Tensor]) -> set[int]:
        """Add the kept buffers to a call's dense inputs. Return the stages that it can skip."""
        self._pending, skipped = {}, set()
        for at, (stage, results) in enumerate(zip(self._plan.stages, self._results, strict=True)):
            if result := next((x for x in reversed(results) if x.is_for(tensors)), None):
                results.remove(result)
                results.append(result)
                skipped.add(at)
            else:
                is_full = len(results) == MOST_RESULTS
                result = self._pending[at] = results.pop(0) if is_full else self._allocate(stage)
                for number, copy in result.inputs.items():
                    ctypes.memmove(copy.data_ptr(), tensors[number].data_ptr(), copy.nbytes)
            tensors |= result.values
        return skipped

    def end_call(self) -> None:
        """Only for a call that ran to its end within the error bound."""
        for at, result in self._pending.items():
            self._results[at].append(result)
        self._pending = {}

    def clear(self) -> None:
        self._results, self._pending = [[] for _ in self._results], {}

    def _allocate(self, stage: Stage) -> _Result:
        def empty(number: int) -> torch.Tensor:
            buffer = self._plan.buffers[number]
            return torch.empty(buffer.size, dtype=torch_dtype(buffer.dtype), device="cpu")

        return _Result(*({n: empty(n) for n in numbers} for numbers in (stage.inputs, stage.kept)))


class RecentBuilds:
    """Only a component's latest builds keep results."""

    def __init__(self) -> None:
        self._latest: list[KeptResults] = []

    def use(self, results: KeptResults) -> None:
        self._latest = [*(each for each in self._latest if each is not results), results]
        if len(self._latest) > MOST_BUILDS:
            self._latest.pop(0).clear()
