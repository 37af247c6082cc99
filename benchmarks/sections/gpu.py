"""On a GPU: accel beside eager fp16 and torch.compile's max-autotune, all on an fp16 pipeline."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch

import accel
from accel.support.timing import peak_bytes, reset_peak, timed
from benchmarks import models
from benchmarks.contenders import ours
from benchmarks.figures import Figure, or_failure
from benchmarks.measure import best_seconds, relative_error
from benchmarks.plan import Plan
from benchmarks.workloads import PICTURE_PARTS, seeded

Workloads = dict[str, Callable[[], torch.Tensor]]
_GPU = torch.device("cuda")


def _max_autotune(pipe: Any, plan: Plan) -> None:
    for name in PICTURE_PARTS:
        module = attrgetter(name)(pipe).to(memory_format=torch.channels_last)
        # A pipeline keeps the text encoder's first result, which a CUDA graph would overwrite.
        mode = "max-autotune" + "-no-cudagraphs" * (name == "text_encoder")
        module.forward = torch.compile(module.forward, mode=mode, dynamic=False)


def _ours_alone(pipe: Any, plan: Plan) -> None:
    accel.compile(pipe, "tvm", work_dir=plan.store, strict=True, options={"library_kernels": False})


_CONTENDERS: dict[str, Callable[[Any, Plan], None]] = {
    "accel": ours.compile_model,
    "accel, own kernels only": _ours_alone,
    "eager fp16": lambda pipe, plan: None,
    "torch.compile": _max_autotune,
}


def measure(plan: Plan) -> Iterator[Figure]:
    if not torch.cuda.is_available():
        yield Figure("GPU", "device", "name", "none that PyTorch can use, so nothing ran", "text")
        return
    yield Figure("GPU", "device", "name", torch.cuda.get_device_name(), "text")
    exact = workloads(models.stable_diffusion(plan).to("cuda"), plan)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = {title: run() for title, run in exact.items()}
    del exact
    our_seconds: dict[str, float] = {}
    for name in _CONTENDERS:
        gc.collect()
        reset_peak(_GPU)
        yield from or_failure(f"{name} on the GPU", _contend(plan, name, expected, our_seconds))


def _contend(
    plan: Plan, name: str, expected: dict[str, torch.Tensor], our_seconds: dict[str, float]
) -> Iterator[Figure]:
    pipe = models.stable_diffusion(plan).to("cuda", torch.float16)
    _CONTENDERS[name](pipe, plan)
    for title, run in workloads(pipe, plan).items():
        yield Figure("GPU first call", name, title, timed(run)[1], "s")
        error = relative_error(run(), expected[title])
        seconds = best_seconds(run, max(plan.repeats, 3))
        yield Figure("GPU time", name, title, seconds, "s")
        yield Figure("GPU error against eager fp32", name, title, error, "relative L2")
        if name == "accel":
            our_seconds[title] = seconds
        elif title in our_seconds:
            yield Figure("GPU speed-up", f"over {name}", title, seconds / our_seconds[title], "x")
    yield Figure("GPU memory", name, "peak", peak_bytes(_GPU) / 2**30, "GiB")
    yield from ours.report_figures(pipe, f"GPU report of {name}")


def workloads(pipe: Any, plan: Plan) -> Workloads:
    """Each waits for the GPU by bringing its result to the CPU."""
    width, height = (side // pipe.vae_scale_factor for side in plan.size)
    latents = torch.randn(1, 4, height, width, generator=seeded(0)).to(pipe.device, pipe.dtype)
    text = torch.randn(2, 77, pipe.unet.config.cross_attention_dim, generator=seeded(1)).to(latents)
    tokens = torch.randint(pipe.text_encoder.config.vocab_size, (2, 1, 77), generator=seeded(2))
    tokens, timestep = tokens.to(pipe.device), torch.tensor(501, device=pipe.device)

    def picture() -> torch.Tensor:
        return pipe(
            prompt_embeds=pipe.text_encoder(tokens[0])[0],
            negative_prompt_embeds=pipe.text_encoder(tokens[1])[0],
            latents=latents,
            width=plan.size[0],
            height=plan.size[1],
            num_inference_steps=plan.steps,
            output_type="pt",
        ).images.cpu()

    return {
        "UNet step": lambda: pipe.unet(torch.cat([latents] * 2), timestep, text).sample.cpu(),
        "VAE decode": lambda: pipe.vae.decode(
            latents / pipe.vae.config.scaling_factor
        ).sample.cpu(),
        "CLIP": lambda: pipe.text_encoder(tokens[0])[0].cpu(),
        f"{plan.steps}-step picture": picture,
    }
