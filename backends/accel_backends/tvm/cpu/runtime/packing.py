"""Runs the kernels that pack weights."""

from collections.abc import Mapping
from typing import Any

import torch

from ...runtime.layout import dense_strides
from ...runtime.memory import Memory
from .kernels import Kernels
from .table import Table


class Packer:
    """Packs one layer after another through one buffer, since fresh pages are slow to get."""

    def __init__(self, kernels: Kernels, workers: int) -> None:
        self._kernels, self._workers = kernels, workers
        self._floats = torch.empty(0, device="cpu")

    def __call__(self, launch: Mapping[str, Any], weight: torch.Tensor, out: torch.Tensor) -> None:
        needed = weight.numel() + launch["scratch"] * self._workers
        if len(self._floats) < needed:
            self._floats = Memory(4 * needed).bytes.view(torch.float32)
        scratch, staged = self._floats[:needed].split([needed - weight.numel(), weight.numel()])
        # A kernel gets a copy, since `data_ptr` on a model's weight would count as a write to it.
        staged.view(weight.shape).copy_(weight)
        columns = len(weight) // launch["parts"]
        operands = [
            (staged.data_ptr(), dense_strides((launch["parts"], columns, weight[0].numel()))[:2]),
            (out.data_ptr(), dense_strides(launch["shape"])[:2]),
        ]
        table = Table(self._kernels.entry, [(launch, len(operands))])
        table.write(0, operands)
        table.bind(range(1), scratch.data_ptr(), self._workers)()
