"""The sections that only set contenders side by side on workloads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import accel
from accel.machine import has_bf16
from benchmarks.measure import PRECISIONS, compare, ours
from benchmarks.models import Load, Workload, sample, sd15, trained, transformer
from benchmarks.peers import bf16, contender, inductor, ipex, openvino, traced
from benchmarks.plan import Plan
from benchmarks.summary import FAILURES, Figure


def workloads(plan: Plan) -> Iterator[Figure]:
    yield from compare(plan, "compare", _components(plan), _contenders(plan, plan.contenders))
    # A picture is too long to repeat, or to run for the error alone.
    left_out = ["accel-fp32", *["eager-bf16"] * (not has_bf16())]
    rivals = _contenders(plan, (name for name in plan.contenders if name not in left_out))
    yield from compare(plan, "compare", _picture(plan), rivals, repeats=1)


def other_models(plan: Plan) -> Iterator[Figure]:
    left_out = [*PRECISIONS, "openvino-int8"]
    peers = _contenders(plan, (name for name in plan.contenders if name not in left_out))
    for case in sample.draw(plan.seed, plan.cases, plan.tiny):
        own = ours(plan, dtype=torch.bfloat16 if case.model == "sdxl" else None)
        rivals = [own] * ("accel" in plan.contenders) + peers
        for f in compare(plan, "sample", {str(case): partial(sample.load, plan, case)}, rivals):
            # There are too many cases for a column each.
            yield f if f.table in (FAILURES, "Notes") else replace(f, row=f.column, column=f.row)


def threads(plan: Plan) -> Iterator[Figure]:
    alone = ours(plan, "accel on 1 thread", prepare=lambda model: torch.set_num_threads(1))
    return compare(plan, "threads", _components(plan), [ours(plan), alone])


def by_hand(plan: Plan) -> Iterator[Figure]:
    """IPEX needs its own torch, so its environment measures it alone."""
    backend, peers = "inductor", [contender("torch.compile", inductor.with_fused_qkv)]
    if accel.backends()["ipex"].available:
        backend, peers = "ipex", [contender("ipex.optimize", traced(ipex.optimised))]
        peers.append(contender("ipex.optimize, traced", traced(ipex.frozen)))
    rivals = [ours(plan, backend=backend, target=None), *peers]
    return compare(plan, "by-hand", trained.workloads(plan), rivals, repeats=max(plan.repeats, 5))


def on_gpu(plan: Plan) -> Iterator[Figure]:
    """Every contender but the baseline has the model in fp16."""
    if not torch.cuda.is_available():
        yield Figure("GPU", "device", "name", "none that PyTorch can use, so nothing ran", "text")
        return
    yield Figure("GPU", "device", "name", torch.cuda.get_device_name(), "text")
    rivals = [
        ours(plan),
        ours(plan, "accel, own kernels only", backend="tvm", options={"library_kernels": False}),
        dict(backend=None, name="eager fp16"),
        contender("torch.compile", inductor.max_autotune),
    ]
    rivals = [each | dict(dtype=torch.float16) for each in rivals]
    loads = {k: partial(_to_gpu, load) for k, load in (_components(plan) | _picture(plan)).items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        # CUDA graphs are recorded on the second call.
        yield from compare(plan, "gpu", loads, rivals, repeats=max(plan.repeats, 3), warmup=2)


def _components(plan: Plan) -> dict[str, Load]:
    """The plan's workloads that are one call of a module, by title."""
    every = {
        "unet": ("UNet step", sd15.unet),
        "vae-decode": ("VAE decode", sd15.decode),
        "vae-encode": ("VAE encode", sd15.encode),
        "clip": ("CLIP", sd15.clip),
        "flux": ("Flux", transformer.flux),
        "sd3": ("SD3", transformer.sd3),
        "wan": ("Wan", transformer.wan),
        "t5": ("T5", transformer.t5),
        "vit": ("ViT", transformer.vit),
    }
    chosen = (every[name] for name in plan.workloads if name != "picture")
    return {title: partial(load, plan) for title, load in chosen}


def _picture(plan: Plan) -> dict[str, Load]:
    is_wanted = "picture" in plan.workloads
    return {f"{plan.steps}-step picture": partial(sd15.picture, plan)} if is_wanted else {}


def _contenders(plan: Plan, names: Iterable[str]) -> list[dict[str, Any]]:
    every = {name: [ours(plan, name)] for name in PRECISIONS} | {
        "eager": [],  # It is always there, as the baseline.
        "openvino": [*map(openvino.contender, openvino.PRECISIONS)],
        "openvino-int8": [openvino.quantised()],
        "inductor": [contender("inductor", inductor.frozen)],
        "eager-bf16": [contender("eager-bf16" + " (emulated)" * (not has_bf16()), bf16.in_bf16)],
    }
    return [each for name in dict.fromkeys(names) for each in every[name]]


def _to_gpu(load: Load) -> Workload:
    model, example = load()
    return model.to("cuda"), tree_map_only(torch.Tensor, torch.Tensor.cuda, example)
