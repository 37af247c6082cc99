"""A seeded sample of models, sizes and batches, which no kernel was tuned to.

ResNet-50 and DDPM have their trained weights. The rest are the published architectures with seeded
random weights.
"""

from __future__ import annotations

import itertools
import random
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import ControlNetModel, PixArtTransformer2DModel, UNet2DConditionModel

from benchmarks.models import Workload, noise, saved, trained
from benchmarks.plan import Plan

MAX_BATCH = 4
# Of a whole batch. A larger case takes each peer minutes a call on a small machine.
MAX_PIXELS = 1024 * 1024
# The sides that each model is drawn at. DDPM's attention is too slow far beyond its own 32.
SIDES = {
    "resnet-50": range(256, 1025, 8),
    "ddpm": range(32, 65, 8),
    "controlnet": range(256, 1025, 8),
    "pixart": range(256, 1025, 16),
    "sd-2.1": range(256, 1025, 8),
    "sdxl": range(256, 1025, 8),
}
_CONTROLNET = dict(cross_attention_dim=768, attention_head_dim=8)
_PIXART_SIGMA = dict(caption_channels=4096, use_additional_conditions=False)
_SD21 = dict(
    cross_attention_dim=1024,
    attention_head_dim=(5, 10, 20, 20),
    use_linear_projection=True,
    upcast_attention=True,
)
_SDXL = dict(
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
# The class, its configuration, and the shape of its text.
_SEEDED: dict[str, tuple[Any, dict[str, Any], tuple[int, int]]] = {
    "controlnet": (ControlNetModel, _CONTROLNET, (77, 768)),
    "pixart": (PixArtTransformer2DModel, _PIXART_SIGMA, (300, 4096)),
    "sd-2.1": (UNet2DConditionModel, _SD21, (77, 1024)),
    "sdxl": (UNet2DConditionModel, _SDXL, (77, 2048)),
}


@dataclass(frozen=True)
class Case:
    model: str
    width: int
    height: int
    batch: int

    def __str__(self) -> str:
        return f"{self.model}, {self.batch} x {self.width}x{self.height}"


def draw(seed: int, count: int, tiny: bool = False) -> list[Case]:
    """Go round the models, so that each is drawn equally often."""
    source = random.Random(seed)

    def one(model: str) -> Case:
        batch = source.randint(1, MAX_BATCH)
        while True:
            width, height = source.choices(SIDES[model], k=2)
            if batch * width * height <= MAX_PIXELS:
                return Case(model, width, height, batch)

    models = ["ddpm"] if tiny else list(SIDES)
    return [one(model) for model in itertools.islice(itertools.cycle(models), count)]


def load(plan: Plan, case: Case) -> Workload:
    batch, height, width = case.batch, case.height, case.width
    picture, latents = noise(batch, 3, height, width), noise(batch, 4, height // 8, width // 8)
    # OpenVINO cannot name the parts of diffusers' result classes.
    step = dict(timestep=torch.tensor([501] * batch), return_dict=False)
    if case.model == "resnet-50":
        return trained.resnet(plan), dict(pixel_values=picture, return_dict=False)
    if case.model == "ddpm":
        return trained.ddim(plan).unet, dict(sample=picture, **step)

    kind, config, text = _SEEDED[case.model]
    folder = saved(plan, case.model, lambda: _adjusted(case.model, kind(**config)))
    call = {"hidden_states" if case.model == "pixart" else "sample": latents, **step}
    call["encoder_hidden_states"] = noise(batch, *text)
    if case.model == "controlnet":
        call["controlnet_cond"] = picture
    if case.model == "pixart":  # Its prompts are 300 tokens of T5, with a mask over the padding.
        call["encoder_attention_mask"] = (torch.arange(300) < 60).long().repeat(batch, 1)
    if case.model == "sdxl":
        sizes = torch.tensor([[height, width, 0, 0, height, width]] * batch).float()
        call["added_cond_kwargs"] = dict(text_embeds=noise(batch, 1280), time_ids=sizes)
    return kind.from_pretrained(folder), call


def _adjusted(name: str, model: torch.nn.Module) -> torch.nn.Module:
    # A new ControlNet's last layers are zero, which would hide every error.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()
    # accel gets SDXL in bf16 to fit in memory, and the peers get the same values in fp32.
    return model.bfloat16().float() if name == "sdxl" else model
