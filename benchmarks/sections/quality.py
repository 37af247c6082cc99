"""accel's error beside eager bf16's on trained weights, which have outliers unlike random ones."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from PIL import Image

from accel.model import calling
from benchmarks import peers
from benchmarks.measure import PRECISIONS, compiled, relative_error
from benchmarks.models import photograph, trained
from benchmarks.peers.bf16 import BF16_LABEL, in_bf16
from benchmarks.plan import Plan
from benchmarks.summary import Figure, or_failure

_TABLE = "Error against eager fp32, trained weights"


def measure(plan: Plan) -> Iterator[Figure]:
    yield from or_failure("DDIM", _ddim(plan))
    for source in trained.vae_sources(plan):
        yield from or_failure(source, _vae(plan, source))
    load, picture = partial(trained.resnet, plan), photograph((224, 224))
    yield from _errors(plan, "ResNet-50 logits", load, lambda model: model(picture).logits)


def _ddim(plan: Plan) -> Iterator[Figure]:
    steps = 2 if plan.tiny else 50

    def draw(pipe: Any) -> torch.Tensor:
        output = calling.run(pipe, dict(batch_size=4, num_inference_steps=steps, output_type="np"))
        return torch.from_numpy(output.images).permute(0, 3, 1, 2) * 2 - 1

    pictures = yield from _errors(plan, f"{steps} DDIM steps", partial(trained.ddim, plan), draw)
    _save(pictures, plan.out / "ddim.png")


def _vae(plan: Plan, source: str) -> Iterator[Figure]:
    name, load = Path(source).name, partial(AutoencoderKL.from_pretrained, source)
    picture = photograph(plan.size)
    latents, *_ = yield from _errors(
        plan, f"{name} encode", load, lambda vae: vae.encode(picture).latent_dist.mean
    )
    # Every decoder gets eager's latents, so that its error is its own.
    pictures = yield from _errors(plan, f"{name} decode", load, lambda vae: vae.decode(latents)[0])
    _save(pictures, plan.out / f"{name}.png")


def _errors(
    plan: Plan, row: str, load: Callable[[], Any], run: Callable[[Any], torch.Tensor]
) -> Generator[Figure, None, list[torch.Tensor]]:
    """Return eager fp32's result, and then one for each column."""
    reference = run(load())
    results = {BF16_LABEL: run(peers.apply(in_bf16, load()))}
    for name in ("accel", "accel-int8"):
        if name in plan.contenders:
            results[name] = run(compiled(plan, load(), PRECISIONS[name]))
    for column, result in results.items():
        yield Figure(_TABLE, row, column, relative_error(result, reference), "relative L2")
    return [reference, *results.values()]


def _save(batches: list[torch.Tensor], file: Path) -> None:
    columns = [torch.cat(list(batch.float()), dim=1) for batch in batches]
    pixels = (torch.cat(columns, dim=2).clamp(-1, 1) * 127.5 + 127.5).round().byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file)
