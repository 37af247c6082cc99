"""The models that a bundle times. They have their published sizes, and weights from a seed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
import transformers

from tests import models

Case = tuple[Any, dict[str, Any]]


@contextlib.contextmanager
def _made_in(dtype: torch.dtype) -> Iterator[None]:
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def sd15(device: torch.device) -> Case:
    """A picture of 512x512 in 20 steps, in fp16."""
    text = dict(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    with device, _made_in(torch.float16):
        unet = diffusers.UNet2DConditionModel(64, cross_attention_dim=768, attention_head_dim=8)
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        )
        clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**text))
        latents = torch.randn(1, 4, 64, 64)
    pipe = models.stable_diffusion(unet=unet, vae=vae, text_encoder=clip)
    return pipe, dict(prompt="a fox", latents=latents, num_inference_steps=20, output_type="pt")


def flux(device: torch.device, heads: int = 24, side: int = 64, words: int = 512) -> Case:
    """One step at 1024x1024 in bf16, with 6 of the 57 blocks."""
    with device, _made_in(torch.bfloat16):
        model = diffusers.FluxTransformer2DModel(
            num_layers=2, num_single_layers=4, num_attention_heads=heads
        )
        call = dict(
            hidden_states=torch.randn(1, side * side, 64),
            encoder_hidden_states=torch.randn(1, words, 4096),
            pooled_projections=torch.randn(1, 768),
            timestep=torch.tensor([0.5]),
            img_ids=torch.cartesian_prod(torch.zeros(1), *[torch.arange(0.0, side)] * 2),
            txt_ids=torch.zeros(words, 3),
        )
    return model.eval(), call


def tiny(device: torch.device) -> Case:
    """That Flux with one head and a few tokens, which the simulator can run too."""
    return flux(device, heads=1, side=4, words=8)


CASES: dict[str, Callable[[torch.device], Case]] = {"tiny": tiny, "sd15": sd15, "flux": flux}
