"""The models that are measured.

"SD 1.5" is its exact architecture with seeded random UNet and CLIP weights and the published VAE,
so it needs no large download and no licence. It is saved once, and loaded as a user's would be.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import diffusers
import torch
import transformers
from diffusers import (
    AutoencoderKL,
    DDIMPipeline,
    DDIMScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    UNet2DModel,
)
from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel, LlamaConfig, LlamaForCausalLM

from accel.tools import files
from benchmarks.plan import SD_VAE, VAES, Plan

_SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def stable_diffusion(plan: Plan) -> StableDiffusionPipeline:
    folder = saved(plan, "pipeline", _toy_stable_diffusion if plan.tiny else _sd15)
    return _load(StableDiffusionPipeline, folder, tokenizer=None)


def ddim(plan: Plan) -> DDIMPipeline:
    source = saved(plan, "ddim", _toy_ddim) if plan.tiny else "google/ddpm-cifar10-32"
    return _load(DDIMPipeline, source)


def vae_sources(plan: Plan) -> list[str]:
    return [str(saved(plan, "vae", _toy_vae))] if plan.tiny else list(VAES)


def language_model(plan: Plan, dtype: torch.dtype) -> tuple[LlamaForCausalLM, torch.Tensor]:
    """Return the model, and as its prompt 900 tokens of the Python Language Reference."""
    transformers.logging.disable_progress_bar()
    text = " ".join(f"{topics['objects']} {topics['execmodel']}".replace("*", "").split())
    if plan.tiny:
        source, tokens = str(saved(plan, "llama", _toy_llama)), list(text.encode())[:40]
    else:
        source, tokens = _SMOL_LM, AutoTokenizer.from_pretrained(_SMOL_LM).encode(text)[:900]
    return LlamaForCausalLM.from_pretrained(source, dtype=dtype), torch.tensor([tokens])


def _load(pipeline_class: Any, source: Path | str, **components: None) -> Any:
    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    pipe = pipeline_class.from_pretrained(source, **components)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def saved(plan: Plan, name: str, make: Callable[[], Any]) -> Path:
    folder = plan.model_dir / name
    if not folder.exists():
        torch.manual_seed(0)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.staging(folder.parent) as aside:
            make().save_pretrained(partial := Path(aside, name))
            partial.rename(folder)
    return folder


def _sd15() -> StableDiffusionPipeline:
    return _assemble(
        UNet2DConditionModel(sample_size=64, cross_attention_dim=768, attention_head_dim=8),
        AutoencoderKL.from_pretrained(SD_VAE),
        CLIPTextConfig(
            hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12
        ),
    )


def _toy_stable_diffusion() -> StableDiffusionPipeline:
    unet = UNet2DConditionModel(
        sample_size=64,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(32,),
        layers_per_block=1,
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    text = CLIPTextConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    return _assemble(unet, _toy_vae(), text)


def _toy_vae() -> AutoencoderKL:
    return AutoencoderKL(block_out_channels=(32,), mid_block_add_attention=False)


def _toy_ddim() -> DDIMPipeline:
    unet = UNet2DModel(
        sample_size=32,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(32,),
        layers_per_block=1,
        add_attention=False,
    )
    return DDIMPipeline(unet, DDIMScheduler())


def _toy_llama() -> LlamaForCausalLM:
    sizes = dict(vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1))


def _assemble(
    unet: UNet2DConditionModel, vae: AutoencoderKL, text: CLIPTextConfig
) -> StableDiffusionPipeline:
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )
    return StableDiffusionPipeline(
        vae=vae,
        text_encoder=CLIPTextModel(text),
        tokenizer=None,
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
