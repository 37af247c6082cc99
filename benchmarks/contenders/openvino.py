"""OpenVINO, converted from `torch.export`, in bf16 where the processor has it."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from accel.machine import has_bf16
from benchmarks.contenders.swap import Forward


class _TensorsOnly(torch.nn.Module):
    """One call of a module, with every argument but its tensors fixed."""

    def __init__(self, module: torch.nn.Module, call: object) -> None:
        super().__init__()
        self.module = module
        leaves, self.structure = tree_flatten(call)
        self.constants = {i: leaf for i, leaf in enumerate(leaves) if not torch.is_tensor(leaf)}

    def forward(self, *tensors: torch.Tensor) -> Any:
        leaves = list(tensors)
        for index, constant in self.constants.items():
            leaves.insert(index, constant)
        args, kwargs = tree_unflatten(leaves, self.structure)
        return self.module(*args, **kwargs)


def convert(module: torch.nn.Module) -> Forward:
    """Compile the module for its first call. The workloads make all later calls like it."""
    compiled: Forward | None = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled
        tensors = [x.contiguous() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if compiled is None:
            compiled = _compile(_TensorsOnly(module, (args, kwargs)), tensors)
        return compiled(*tensors)

    return call


def _compile(module: torch.nn.Module, example: list[torch.Tensor]) -> Forward:
    # Unless this is set first, importing OpenVINO sends usage data.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    exported = torch.export.export(module, tuple(example))
    output_structure = exported.call_spec.out_spec
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if has_bf16() else "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    # With static shapes, as the other contenders have, OpenVINO picks its best kernels.
    model = openvino.convert_model(exported, input=[list(tensor.shape) for tensor in example])
    compiled = openvino.Core().compile_model(model, "CPU", settings)

    def call(*tensors: torch.Tensor) -> Any:
        outputs = compiled([tensor.numpy() for tensor in tensors]).to_tuple()
        return tree_unflatten([torch.from_numpy(output) for output in outputs], output_structure)

    return call
