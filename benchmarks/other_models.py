"""The models of the sample, each with the arguments of one call.

ResNet-50 and DDPM have their trained weights. The rest are the published architectures with seeded
random weights, saved once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from diffusers import ControlNetModel, PixArtTransformer2DModel, UNet2DConditionModel
from transformers import ResNetConfig, ResNetForImageClassification

from benchmarks import models
from benchmarks.cases import Case
from benchmarks.plan import Plan
from benchmarks.workloads import noise

Loaded = tuple[torch.nn.Module, dict[str, Any]]
# accel gets these in bf16, to fit in memory. Peers read the same values as fp32 from a mapped file.
IN_BF16 = ("sdxl",)


def load(plan: Plan, case: Case) -> Loaded:
    model, call = _LOADERS[case.model](plan, case)
    # OpenVINO cannot name the parts of diffusers' result classes.
    return model, call | dict(return_dict=False)


def resnet(plan: Plan) -> torch.nn.Module:
    if plan.tiny:
        torch.manual_seed(0)
        return ResNetForImageClassification(ResNetConfig(hidden_sizes=[32], depths=[1])).eval()
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def _picture(case: Case) -> torch.Tensor:
    return noise(case.batch, 3, case.height, case.width)


def _denoising(case: Case, text_size: int, tokens: int = 77) -> dict[str, Any]:
    return dict(
        sample=noise(case.batch, 4, case.height // 8, case.width // 8),
        timestep=torch.tensor([501] * case.batch),
        encoder_hidden_states=noise(case.batch, tokens, text_size),
    )


def _seeded(plan: Plan, case: Case, kind: Any, make: Callable[[], Any]) -> Any:
    return kind.from_pretrained(models.saved(plan, case.model, make))


def _resnet(plan: Plan, case: Case) -> Loaded:
    return resnet(plan), dict(pixel_values=_picture(case))


def _ddpm(plan: Plan, case: Case) -> Loaded:
    timestep = torch.tensor([501] * case.batch)
    return models.ddim(plan).unet, dict(sample=_picture(case), timestep=timestep)


def _controlnet(plan: Plan, case: Case) -> Loaded:
    def make() -> ControlNetModel:
        model = ControlNetModel(cross_attention_dim=768, attention_head_dim=8)
        # A new ControlNet's last layers are zero, which would hide every error.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
                layer.reset_parameters()
        return model

    call = _denoising(case, 768) | dict(controlnet_cond=_picture(case))
    return _seeded(plan, case, ControlNetModel, make), call


def _pixart(plan: Plan, case: Case) -> Loaded:
    """PixArt-Σ, whose prompts are 300 tokens of T5 with a mask over the padding."""

    def make() -> PixArtTransformer2DModel:
        return PixArtTransformer2DModel(caption_channels=4096, use_additional_conditions=False)

    call = _denoising(case, 4096, tokens=300)
    call["hidden_states"] = call.pop("sample")
    call["encoder_attention_mask"] = (torch.arange(300) < 60).long().repeat(case.batch, 1)
    return _seeded(plan, case, PixArtTransformer2DModel, make), call


def _sd21(plan: Plan, case: Case) -> Loaded:
    def make() -> UNet2DConditionModel:
        return UNet2DConditionModel(
            cross_attention_dim=1024,
            attention_head_dim=(5, 10, 20, 20),
            use_linear_projection=True,
            upcast_attention=True,
        )

    return _seeded(plan, case, UNet2DConditionModel, make), _denoising(case, 1024)


def _sdxl(plan: Plan, case: Case) -> Loaded:
    def make() -> UNet2DConditionModel:
        model = UNet2DConditionModel(
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            block_out_channels=(320, 640, 1280),
            transformer_layers_per_block=(1, 2, 10),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
        return model.bfloat16().float()

    call = _denoising(case, 2048)
    sizes = [case.height, case.width, 0, 0, case.height, case.width]
    call["added_cond_kwargs"] = dict(
        text_embeds=noise(case.batch, 1280),
        time_ids=torch.tensor([sizes] * case.batch, dtype=torch.float32),
    )
    return _seeded(plan, case, UNet2DConditionModel, make), call


_LOADERS = {
    "resnet-50": _resnet,
    "ddpm": _ddpm,
    "controlnet": _controlnet,
    "pixart": _pixart,
    "sd-2.1": _sd21,
    "sdxl": _sdxl,
}
