"""OpenVINO, converted from `torch.export`, with static shapes and the latency hint."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

from accel.machine import has_bf16, has_fp16
from benchmarks import peers

# Those that the processor has, the likeliest to be fastest first.
PRECISIONS = [*["bf16"] * has_bf16(), *["f16"] * has_fp16(), "f32"]


def contender(precision: str) -> dict[str, Any]:
    peer = peers.traced(functools.partial(_compile, precision))
    return peers.contender(f"openvino:{precision}", peer)


def quantised() -> dict[str, Any]:
    """NNCF's int8 weights and activations, calibrated on the first call."""
    peer = peers.traced(functools.partial(_compile, PRECISIONS[0], int8=True))
    return peers.contender("openvino-int8", peer)


def _quantise(model: Any, example: tuple[torch.Tensor, ...]) -> Any:
    os.environ["NNCF_CI"] = "1"  # NNCF then sends no usage data either.
    import nncf

    calibration = nncf.Dataset([[tensor.numpy() for tensor in example]])
    return nncf.quantize(model, calibration, subset_size=1, model_type=nncf.ModelType.TRANSFORMER)


def _compile(
    precision: str, module: torch.nn.Module, example: tuple[torch.Tensor, ...], int8: bool = False
) -> peers.Forward:
    # Unless this is set first, importing OpenVINO sends usage data.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    exported = torch.export.export(module, example)
    output_structure = exported.call_spec.out_spec
    model = openvino.convert_model(exported, input=[list(tensor.shape) for tensor in example])
    model = _quantise(model, example) if int8 else model
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.Core().compile_model(model, "CPU", settings)

    def call(*tensors: torch.Tensor) -> Any:
        outputs = compiled([tensor.numpy() for tensor in tensors]).to_tuple()
        return tree_unflatten([torch.from_numpy(output) for output in outputs], output_structure)

    return call
