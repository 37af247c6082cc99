"""SD 1.5's exact architecture, with seeded random UNet and CLIP weights and the published VAE.

It needs no large download and no licence.
"""

from __future__ import annotations

import string
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from benchmarks.models import Workload, noise, photograph, saved, tokens, trained
from benchmarks.plan import Plan

# What a first picture adds does not depend on the number of steps.
FEW_STEPS = 2


def pipeline(plan: Plan) -> StableDiffusionPipeline:
    # Random weights give no token a meaning, so a token for each letter will do.
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocab = {token: n for n, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)
    folder = saved(plan, "pipeline", lambda: _assemble(plan))
    pipe = StableDiffusionPipeline.from_pretrained(folder, tokenizer=None)
    pipe.register_modules(tokenizer=tokenizer)
    return pipe


def picture(plan: Plan) -> Workload:
    return pipeline(plan), picture_call(plan.size, plan.steps)


def picture_call(size: tuple[int, int], steps: int = FEW_STEPS) -> dict[str, Any]:
    """Encode a prompt and a negative prompt, denoise under guidance, and decode."""
    call = dict(prompt="a red fox in the snow", num_inference_steps=steps, output_type="pt")
    return call | dict(width=size[0], height=size[1])


def unet(plan: Plan) -> Workload:
    pipe = pipeline(plan)
    return pipe.unet, unet_call(pipe, plan.size)


def unet_call(pipe: Any, size: tuple[int, int]) -> dict[str, Any]:
    return dict(
        sample=torch.cat([latents(pipe, size)] * 2),
        timestep=torch.tensor(501),
        encoder_hidden_states=noise(2, 77, pipe.unet.config.cross_attention_dim, seed=1),
        return_dict=False,
    )


def decode(plan: Plan) -> Workload:
    pipe = pipeline(plan)
    vae = pipe.vae
    vae.forward = lambda z: vae.decode(z).sample
    return vae, dict(z=latents(pipe, plan.size) / vae.config.scaling_factor)


def encode(plan: Plan) -> Workload:
    vae = pipeline(plan).vae
    vae.forward = lambda x: vae.encode(x).latent_dist.mean
    return vae, dict(x=photograph(plan.size))


def clip(plan: Plan) -> Workload:
    model = pipeline(plan).text_encoder
    return model, dict(input_ids=tokens(model.config.vocab_size, 77))


def latents(pipe: Any, size: tuple[int, int]) -> torch.Tensor:
    return noise(1, 4, size[1] // pipe.vae_scale_factor, size[0] // pipe.vae_scale_factor)


def _assemble(plan: Plan) -> StableDiffusionPipeline:
    unet: dict[str, Any] = dict(cross_attention_dim=768, attention_head_dim=8)
    text = dict(
        hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12
    )
    if plan.tiny:
        unet = dict(cross_attention_dim=32, attention_head_dim=2, **trained.TOY_UNET)
        text = dict(
            hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )
    return StableDiffusionPipeline(
        unet=UNet2DConditionModel(sample_size=64, **unet),
        vae=AutoencoderKL.from_pretrained(trained.vae_sources(plan)[0]),
        text_encoder=CLIPTextModel(CLIPTextConfig(**text)),
        tokenizer=None,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
