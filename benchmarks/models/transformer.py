"""Transformers at their published widths. Those with seeded weights are cut to a few layers."""

from __future__ import annotations

from typing import Any

import torch
from diffusers import FluxTransformer2DModel, SD3Transformer2DModel, WanTransformer3DModel
from transformers import T5Config, T5EncoderModel, ViTConfig, ViTForImageClassification

from benchmarks.models import Workload, noise, photograph, seeded, tokens
from benchmarks.plan import Plan


def flux(plan: Plan) -> Workload:
    heads, side, text = (1, 4, 8) if plan.tiny else (24, 32, 256)
    config = dict(num_layers=1, num_single_layers=2, num_attention_heads=heads)
    return seeded(plan, "flux", FluxTransformer2DModel, **config), flux_call(side, text)


def flux_call(side: int, text_tokens: int) -> dict[str, Any]:
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(side).float()] * 2)
    call = _step(noise(1, side * side, 64), text_tokens, torch.tensor([0.5]))
    call |= dict(pooled_projections=noise(1, 768), img_ids=places)
    return call | dict(txt_ids=torch.zeros(text_tokens, 3))


def sd3(plan: Plan) -> Workload:
    heads, side, text = (1, 8, 8) if plan.tiny else (24, 64, 333)
    config = dict(num_layers=4, num_attention_heads=heads, caption_projection_dim=64 * heads)
    call = _step(noise(2, 16, side, side), text, torch.tensor([500, 500]))
    call |= dict(pooled_projections=noise(2, 2048))
    return seeded(plan, "sd3", SD3Transformer2DModel, **config), call


def wan(plan: Plan) -> Workload:
    heads, hidden, size, text = (1, 64, (4, 6), 8) if plan.tiny else (12, 8960, (60, 104), 512)
    config = dict(num_layers=2, num_attention_heads=heads, ffn_dim=hidden)
    call = _step(noise(1, 16, 3, *size), text, torch.tensor([500]))
    return seeded(plan, "wan", WanTransformer3DModel, **config), call


def t5(plan: Plan) -> Workload:
    """Two encoder layers of T5-XXL."""
    heads, text = (1, 8) if plan.tiny else (64, 256)
    sizes = dict(num_layers=2, num_heads=heads, d_model=64 * heads, d_ff=160 * heads)
    config = T5Config(**sizes, feed_forward_proj="gated-gelu")
    call = dict(input_ids=tokens(config.vocab_size, text), return_dict=False)
    return seeded(plan, "t5", T5EncoderModel, config), call


def vit(plan: Plan) -> Workload:
    """The trained ViT-base, on four photographs and their mirror images."""
    if plan.tiny:
        sizes = dict(hidden_size=24, intermediate_size=32, num_hidden_layers=1, image_size=32)
        model = seeded(plan, "vit", ViTForImageClassification, ViTConfig(**sizes))
    else:
        model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    side, names = model.config.image_size, ("astronaut", "chelsea", "coffee", "rocket")
    pictures = torch.cat([photograph((side, side), name) for name in names])
    return model, dict(pixel_values=torch.cat([pictures, pictures.flip(3)]), return_dict=False)


def _step(latents: torch.Tensor, text_tokens: int, timestep: torch.Tensor) -> dict[str, Any]:
    call = dict(hidden_states=latents, timestep=timestep, return_dict=False)
    return call | dict(encoder_hidden_states=noise(len(latents), text_tokens, 4096, seed=1))
