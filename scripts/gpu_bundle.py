"""Build SD 1.5 for a GPU, into a small folder that checks itself with only PyTorch and NumPy.

    python -m scripts.gpu_bundle --target nvidia/nvidia-h100 --out work_dirs/gpu-bundle
    python check.py     # in that folder, on the GPU machine

It holds the builds, accel's runtime and each component's ATen graph, and makes weights from seeds.
This also prints what the kernels and the plans need of the GPU, which takes no GPU to know.
"""

from __future__ import annotations

import argparse
import json
import resource
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import accel_backends
import torch
from accel_backends.tvm import TvmBackend
from accel_backends.tvm.cuda.compiler import RESOURCES, CudaCompiler
from accel_backends.tvm.runtime.plan import PLAN, Plan

import accel
from accel.dispatch.contexts import CallContext
from accel.protocol import Settings
from accel.store import Store
from accel.tools.survey import survey
from benchmarks.__main__ import parse
from benchmarks.models import sd15
from scripts import gpu_bundle_check as check

MIB = 2**20
# Tensors with fewer values, such as gains and positions, travel as they are.
MIN_SEEDED = 8192


def write(contexts: Sequence[CallContext], target: str, out: Path) -> list[Path]:
    """Return the folder of each build."""
    compiler = TvmBackend().compiler(Settings(target, torch.device("cpu"), "auto", {}))
    if not isinstance(compiler, CudaCompiler):
        raise accel.AccelError(f"{target!r} is not an NVIDIA GPU. Try nvidia/nvidia-h100.")
    out.mkdir(parents=True)
    folders = [
        out / check.BUILDS / f"{number}-{context.name}" for number, context in enumerate(contexts)
    ]
    for context, folder in zip(contexts, folders, strict=True):
        folder.mkdir(parents=True)
        compiler.build(context, folder)
        _write_call(context, folder)
    _write_runtime(out)
    return folders


def _write_call(context: CallContext, folder: Path) -> None:
    def stored(tensor: torch.Tensor, seeded: bool) -> Any:
        seeded = seeded and tensor.is_floating_point() and tensor.ndim > 1
        return (tuple(tensor.shape), tensor.dtype) if seeded else tensor.detach().clone()

    graph = context.graph()
    weights = {name: context.weights()[name].read() for name in graph.weights}
    call = {
        "code": graph.module.code,
        "weights": {name: stored(w, w.numel() >= MIN_SEEDED) for name, w in weights.items()},
        "inputs": [stored(x, True) for x in context.capture.gather_inputs(context.call.leaves)],
    }
    torch.save(call, folder / check.CALL)


def _write_runtime(out: Path) -> None:
    """Whole packages, so that no list of modules can go stale. Importing one loads little."""
    caches = shutil.ignore_patterns("__pycache__")
    for package in (accel, accel_backends):
        shutil.copytree(package.__path__[0], out / package.__name__, ignore=caches)
    shutil.copy(check.__file__, out / "check.py")


def needs(folder: Path) -> dict[str, int]:
    plan, kernels = Plan.load(folder / PLAN), json.loads((folder / RESOURCES).read_bytes())
    images = [path.read_bytes() for path in folder.glob("*.fatbin")]

    def mebibytes(*kinds: str) -> int:
        distinct = {repr(b) if b.recipe else id(b): b for b in plan.buffers if b.kind in kinds}
        return round(sum(buffer.bytes for buffer in distinct.values()) / MIB)

    return {
        "launches": sum(step.op == "kernel" for step in plan.steps),
        "PyTorch steps": sum(step.op != "kernel" for step in plan.steps),
        "kernels": len(kernels),
        "products": sum(symbol.startswith(("Gemm", "Attention")) for symbol in kernels),
        "on tensor cores": sum(b"mma.sync" in image for image in images),
        **{
            f"most {name}": max(kernel[name] for kernel in kernels.values())
            for name in ("registers", "shared_bytes", "spilled_bytes", "threads")
        },
        "weights MiB": mebibytes("packed", "fixed"),
        "activations MiB": round(plan.arena_bytes / MIB) + mebibytes("input", "output"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", required=True, help="such as nvidia/geforce-rtx-3070")
    parser.add_argument("--out", type=Path, required=True, help="a folder that does not exist yet")
    parser.add_argument("--dtype", choices=("float16", "float32"), default="float16")
    parser.epilog = "Other flags, such as --size, --tiny and --work-dir, are the benchmark's."
    args, rest = parser.parse_known_args()
    if args.out.exists() or args.out.is_symlink():
        parser.error(f"{args.out} exists already; remove it or choose another --out")
    plan = parse(rest)
    pipe = sd15.pipeline(plan)
    for name in ("text_encoder", "unet", "vae"):
        torch.nn.Module.to(getattr(pipe, name), getattr(torch, args.dtype))
    start, store = time.perf_counter(), Store(plan.store)
    text = torch.zeros(1, 77, pipe.unet.config.cross_attention_dim, dtype=pipe.dtype)
    example = dict(prompt_embeds=text, negative_prompt_embeds=text, num_inference_steps=1)
    example |= dict(width=plan.size[0], height=plan.size[1], output_type="pt")
    calls = survey(pipe.text_encoder, {"input_ids": torch.arange(77)[None]}, None, store)
    calls[0][0].name = "text_encoder"
    calls += survey(pipe, example, ["unet", "vae.decoder"], store)
    try:
        folders = write([context for context, _ in calls], args.target, args.out)
    except accel.AccelError as error:
        parser.error(str(error))
    for folder in folders:
        print(f"{folder.name}: " + ", ".join(f"{k} {v}" for k, v in needs(folder).items()))
    own = sum(w.nbytes for m in (pipe.text_encoder, pipe.unet, pipe.vae) for w in m.parameters())
    size = sum(path.stat().st_size for path in args.out.rglob("*"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB
    print(f"PyTorch's own weights: {own / MIB:.0f} MiB. The bundle: {size / MIB:.1f} MiB.")
    print(f"Captured and built in {time.perf_counter() - start:.0f} s and {peak:.1f} GiB.")


if __name__ == "__main__":
    main()
