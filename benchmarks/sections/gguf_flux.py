"""Flux from a Q4_0 GGUF file with seeded weights, beside diffusers on the same file.

Two copies of the whole model would not fit in memory, so the contenders take turns in one process.
"""

from __future__ import annotations

import functools
import gc
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import psutil
import torch
from diffusers import FluxTransformer2DModel, GGUFQuantizationConfig

import accel
from accel.machine import has_bf16
from accel.support.timing import timed
from accel.tools import files
from benchmarks.measure import compiled, next_step
from benchmarks.models import transformer
from benchmarks.plan import Plan
from benchmarks.summary import Figure

_TABLE = "Flux from a Q4_0 GGUF file"
_DOUBLE_BLOCKS, _TEXT_TOKENS = 19, 512
_KIND = gguf.GGMLQuantizationType.Q4_0


def measure(plan: Plan) -> Iterator[Figure]:
    """Packed copies of the whole model take 22 GiB, so that rate is from a short one."""
    yield from _measure(plan, 1, with_packed=True)
    if not plan.tiny:
        gc.collect()
        yield from _measure(plan, _DOUBLE_BLOCKS, with_packed=False)


def _measure(plan: Plan, double_blocks: int, with_packed: bool) -> Iterator[Figure]:
    dtype = torch.bfloat16 if has_bf16() else torch.float32
    file, column = _saved(plan, double_blocks), f"{3 * double_blocks} blocks"
    quantization = GGUFQuantizationConfig(compute_dtype=dtype)
    model = FluxTransformer2DModel.from_single_file(
        str(file), config=str(file.parent), quantization_config=quantization, dtype=dtype
    ).eval()
    call = transformer.flux_call(*((4, 8) if plan.tiny else (32, _TEXT_TOKENS)))
    for name in ("hidden_states", "encoder_hidden_states", "pooled_projections"):
        call[name] = call[name].to(dtype)

    def step_seconds() -> float:
        steps = (call | next_step(call, number + 1) for number in range(plan.repeats))
        return statistics.median(timed(functools.partial(model, **step))[1] for step in steps)

    yield Figure(_TABLE, "diffusers", column, eager := step_seconds(), "s")
    first = timed(lambda: compiled(plan, model)(**call))[1]
    yield Figure(_TABLE, "accel", column, ours := step_seconds(), "s")
    yield Figure(_TABLE, "accel over diffusers", column, eager / ours, "x")
    yield Figure(_TABLE, "accel's first step", column, first, "s")
    if (error := accel.report(model)["model"].error) is not None:
        yield Figure(_TABLE, "accel's error", column, error, "relative L2")
    resident = psutil.Process().memory_info().rss / 2**30
    yield Figure(_TABLE, "resident after a step", column, resident, "GiB")
    if with_packed:
        accel.restore(model).dequantize()
        compiled(plan, model)(**call)
        yield Figure(_TABLE, "accel, dequantised and packed once", column, step_seconds(), "s")


def _saved(plan: Plan, double_blocks: int) -> Path:
    folder = plan.model_dir / f"flux-gguf-{double_blocks}"
    if not folder.exists():
        depth = dict(num_layers=double_blocks, num_single_layers=2 * double_blocks)
        with torch.device("meta"):
            model = FluxTransformer2DModel(**depth, num_attention_heads=1 if plan.tiny else 24)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.staging(folder.parent) as staging:
            model.save_config(partial := Path(staging, folder.name))
            _write(model, partial / "model.gguf")
            partial.rename(folder)
    return folder / "model.gguf"


def _write(model: Any, file: Path) -> None:
    """Each block is an fp16 scale and then random bits."""
    writer, random = gguf.GGUFWriter(file, "flux"), np.random.default_rng(0)
    values, size = gguf.GGML_QUANT_SIZES[_KIND]
    for name, weight in model.state_dict().items():
        if weight.ndim == 2:
            blocks = random.integers(256, size=(weight.numel() // values, size), dtype=np.uint8)
            signs = random.choice([-1, 1], len(blocks))
            blocks.view(np.float16)[:, 0] = signs / (8 * weight.shape[1] ** 0.5)
            writer.add_tensor(name, blocks.reshape(len(weight), -1), raw_dtype=_KIND)
        else:
            mean = name.endswith("weight")
            writer.add_tensor(name, random.normal(mean, 0.02, weight.shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
