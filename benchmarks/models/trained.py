"""Small models with trained weights, and the toys that stand in for them with --tiny."""

from __future__ import annotations

from pydoc_data.topics import topics
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMPipeline, DDIMScheduler, UNet2DModel
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, ResNetConfig
from transformers import ResNetForImageClassification as ResNet

from benchmarks.models import Load, noise, saved, seeded
from benchmarks.plan import Plan

TOY_UNET = dict(
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
    block_out_channels=(32,),
    layers_per_block=1,
)
# The last one's activations overflow fp16.
_VAES = ["stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae"]
_SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def workloads(plan: Plan) -> dict[str, Load]:
    side = 32 if plan.tiny else 224
    picture = dict(pixel_values=noise(1, 3, side, side), return_dict=False)
    step = dict(sample=noise(1, 3, 32, 32), timestep=torch.tensor([500]), return_dict=False)
    vae, latents = vae_sources(plan)[0], dict(sample=noise(1, 4, 32, 32))
    every: dict[str, Load] = {
        "DDPM step": lambda: (ddim(plan).unet, step),
        "ResNet-50": lambda: (resnet(plan), picture),
        "VAE decode at 256x256": lambda: (AutoencoderKL.from_pretrained(vae).decoder, latents),
    }
    return {"Toy ResNet": every["ResNet-50"]} if plan.tiny else every


def ddim(plan: Plan) -> DDIMPipeline:
    if not plan.tiny:
        return DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    unet = seeded(plan, "ddpm", UNet2DModel, sample_size=32, add_attention=False, **TOY_UNET)
    return DDIMPipeline(unet, DDIMScheduler())


def vae_sources(plan: Plan) -> list[str]:
    """SD 1.5's comes first."""
    toy = dict(block_out_channels=(32,), mid_block_add_attention=False)
    return [str(saved(plan, "vae", lambda: AutoencoderKL(**toy)))] if plan.tiny else _VAES


def resnet(plan: Plan) -> Any:
    if not plan.tiny:
        return ResNet.from_pretrained("microsoft/resnet-50")
    config = ResNetConfig(hidden_sizes=[32], depths=[1])
    return seeded(plan, "resnet", ResNet, config)


def language_model(plan: Plan, dtype: torch.dtype) -> tuple[LlamaForCausalLM, torch.Tensor]:
    """Return the model, and as its prompt 900 tokens of the Python Language Reference."""
    text = " ".join(f"{topics['objects']} {topics['execmodel']}".replace("*", "").split())
    if plan.tiny:
        source, tokens = str(saved(plan, "llama", _toy_llama)), list(text.encode())[:40]
    else:
        source, tokens = _SMOL_LM, AutoTokenizer.from_pretrained(_SMOL_LM).encode(text)[:900]
    return LlamaForCausalLM.from_pretrained(source, dtype=dtype), torch.tensor([tokens])


def _toy_llama() -> LlamaForCausalLM:
    sizes = dict(vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1))
