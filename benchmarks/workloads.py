"""The calls that are timed, on seeded inputs.

Each component is called exactly as the pipeline calls it, so a picture reuses what they compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import skimage.data
import torch
from PIL import Image

from benchmarks.plan import Plan

# The time that a first picture adds does not depend on the number of steps.
FEW_STEPS = 2
PICTURE_PARTS = ("text_encoder", "unet", "vae.decoder")


@dataclass(frozen=True)
class Workload:
    title: str
    components: tuple[str, ...]
    run: Callable[[], torch.Tensor]

    @property
    def is_picture(self) -> bool:
        return self.components == PICTURE_PARTS


def workloads(pipe: Any, size: tuple[int, int], steps: int) -> dict[str, Workload]:
    width, height = (side // pipe.vae_scale_factor for side in size)
    latents = noise(1, 4, height, width)
    text = torch.randn(2, 77, pipe.unet.config.cross_attention_dim, generator=seeded(1))
    image = photograph(size)

    def unet_step() -> torch.Tensor:
        return pipe.unet(
            torch.cat([latents] * 2),
            torch.tensor(501),
            encoder_hidden_states=text,
            timestep_cond=None,
            cross_attention_kwargs=None,
            added_cond_kwargs=None,
            return_dict=False,
        )[0]

    def decode() -> torch.Tensor:
        return pipe.vae.decode(latents / pipe.vae.config.scaling_factor).sample

    return {
        "unet": Workload("UNet step", ("unet",), unet_step),
        "vae-decode": Workload("VAE decode", ("vae.decoder",), decode),
        "vae-encode": Workload("VAE encode", ("vae.encoder",), partial(encode, pipe.vae, image)),
        "clip": Workload("CLIP", ("text_encoder",), partial(_embed_prompt, pipe, seed=2)),
        "picture": Workload(
            f"{steps}-step picture",
            PICTURE_PARTS,
            partial(picture, pipe, size, steps),
        ),
    }


def selected(pipe: Any, plan: Plan) -> list[Workload]:
    every = workloads(pipe, plan.size, plan.steps)
    return [workload for name, workload in every.items() if name in plan.workloads]


def picture(pipe: Any, size: tuple[int, int], steps: int = FEW_STEPS) -> torch.Tensor:
    """Encode a prompt and a negative prompt, denoise under guidance, and decode."""
    return pipe(
        prompt_embeds=_embed_prompt(pipe, seed=2),
        negative_prompt_embeds=_embed_prompt(pipe, seed=3),
        width=size[0],
        height=size[1],
        num_inference_steps=steps,
        generator=seeded(4),
        output_type="pt",
    ).images


def encode(vae: Any, image: torch.Tensor) -> torch.Tensor:
    return vae.encode(image).latent_dist.mean


def photograph(size: tuple[int, int]) -> torch.Tensor:
    """Return NASA's portrait of Eileen Collins as a batch of one, from -1 to 1."""
    pixels = np.array(Image.fromarray(skimage.data.astronaut()).resize(size))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 127.5 - 1


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=seeded(0))


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _embed_prompt(pipe: Any, seed: int) -> torch.Tensor:
    # Random weights give no token a meaning, so seeded ids stand in for a tokenizer.
    tokens = torch.randint(pipe.text_encoder.config.vocab_size, (1, 77), generator=seeded(seed))
    return pipe.text_encoder(tokens)[0]
