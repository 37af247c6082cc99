"""Says which of a plan's stages a call may skip, because their inputs are those of the last call.

Graphs hold addresses, so a stage has one result and it stays in place.
"""

from collections.abc import Sequence

import torch

from ...runtime.plan import Plan
from .device import bytes_of


class Stages:
    def __init__(self, plan: Plan) -> None:
        self._inputs = [{plan.buffers[n].at for n in stage.inputs} for stage in plan.stages]
        self._copies: dict[int, torch.Tensor] = {}
        self._pending: dict[int, torch.Tensor] = {}
        self._generation: int | None = None

    def begin_call(self, inputs: Sequence[torch.Tensor], generation: int) -> set[int]:
        """`generation` names the weights. Comparing waits for the GPU, once for each input."""
        is_current, copies = generation == self._generation, self._copies
        self._generation, self._copies, self._pending = generation, {}, {}
        changed = set()
        for at in set().union(*self._inputs):
            bits = bytes_of(inputs[at].detach().contiguous())
            copy = copies.get(at) if is_current else None
            if copy is None or copy.device != bits.device or not torch.equal(copy, bits):
                changed.add(at)
                copy = bits.clone()
            self._pending[at] = copy
        return {
            stage for stage, needed in enumerate(self._inputs) if needed and not needed & changed
        }

    def end_call(self) -> None:
        """Only for a call that ran to its end."""
        self._copies, self._pending = self._pending, {}
