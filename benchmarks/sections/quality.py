"""accel's error beside eager bf16's on trained weights, which have outliers unlike random ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from PIL import Image

from accel.tools import files
from benchmarks import models, other_models, workloads
from benchmarks.contenders import ours
from benchmarks.contenders.bf16 import BF16_LABEL, in_bf16
from benchmarks.contenders.swap import swap
from benchmarks.figures import Figure, or_failure
from benchmarks.measure import relative_error, remembered
from benchmarks.plan import Plan

_TABLE = "Error against eager fp32, trained weights"


def ddim(plan: Plan) -> Iterator[Figure]:
    steps = 2 if plan.tiny else 50
    row = f"{steps} DDIM steps"

    def draw(pipe: Any) -> torch.Tensor:
        output = pipe(4, workloads.seeded(0), num_inference_steps=steps, output_type="np")
        return torch.from_numpy(output.images).permute(0, 3, 1, 2) * 2 - 1

    plain, rounded = (models.ddim(plan) for _ in range(2))
    swap(rounded.unet, in_bf16)
    reference = remembered(plan, row, partial(draw, plain))
    results = {
        BF16_LABEL: remembered(plan, f"{row} in bf16", partial(draw, rounded)),
    }
    results |= {name: draw(pipe) for name, pipe in _compiled(plan, partial(models.ddim, plan))}
    yield from _errors(row, reference, results)
    _save(plan, "ddim.png", reference, results)


def photograph(plan: Plan) -> Iterator[Figure]:
    for source in models.vae_sources(plan):
        yield from or_failure(source, _through_vae(plan, source))


def resnet(plan: Plan) -> Iterator[Figure]:
    load = partial(other_models.resnet, plan)
    picture = workloads.photograph((224, 224))
    plain, rounded = load(), load()
    swap(rounded, in_bf16)
    contenders = {BF16_LABEL: rounded, **dict(_compiled(plan, load))}
    results = {name: model(picture).logits for name, model in contenders.items()}
    yield from _errors("ResNet-50 logits", plain(picture).logits, results)


def _compiled(plan: Plan, load: Callable[[], Any]) -> Iterator[tuple[str, Any]]:
    for contender in ("accel", "accel-int8"):
        if contender in plan.contenders:
            ours.compile_model(model := load(), plan, ours.PRECISIONS[contender])
            yield contender, model


def _through_vae(plan: Plan, source: str) -> Iterator[Figure]:
    name = Path(source).name
    load = partial(AutoencoderKL.from_pretrained, source)
    plain, rounded, compiled = load(), load(), dict(_compiled(plan, load))
    swap(rounded.encoder, in_bf16)
    swap(rounded.decoder, in_bf16)

    # Every decoder gets eager's latents, so that each half's error is its own.
    given = workloads.photograph(plan.size)
    for half, run in {"encode": workloads.encode, "decode": _decode}.items():
        row = f"{name} {half}"
        reference = remembered(plan, row, partial(run, plain, given))
        results = {
            BF16_LABEL: remembered(plan, f"{row} in bf16", partial(run, rounded, given)),
        }
        results |= {contender: run(vae, given) for contender, vae in compiled.items()}
        yield from _errors(row, reference, results)
        given = reference
    _save(plan, f"{name}.png", reference, results)


def _decode(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    return vae.decode(latents).sample


def _errors(row: str, reference: torch.Tensor, results: dict[str, Any]) -> Iterator[Figure]:
    for column, result in results.items():
        yield Figure(_TABLE, row, column, relative_error(result, reference), "relative L2")


def _save(plan: Plan, name: str, reference: torch.Tensor, results: dict[str, Any]) -> None:
    """Save a column of pictures for eager fp32, and then one for each column of the table."""
    columns = [torch.cat(list(batch.float()), dim=1) for batch in [reference, *results.values()]]
    pixels = (torch.cat(columns, dim=2).clamp(-1, 1) * 127.5 + 127.5).round().byte()
    with files.replacing(plan.out / name, files.none_is_ours, plan.overwrite) as file:
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file)
