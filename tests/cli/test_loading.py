import re

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from accel.cli.loading import load_model

# From diffusers' names to those in checkpoint files, for models with a single level.
RENAMES = {
    "unet": [
        (r"time_embedding.linear_1", "time_embed.0"),
        (r"time_embedding.linear_2", "time_embed.2"),
        (r"conv_in", "input_blocks.0.0"),
        (r"conv_norm_out", "out.0"),
        (r"conv_out", "out.2"),
        (r"down_blocks.0.resnets.0", "input_blocks.1.0"),
        (r"mid_block.resnets.0", "middle_block.0"),
        (r"mid_block.attentions.0", "middle_block.1"),
        (r"mid_block.resnets.1", "middle_block.2"),
        (r"up_blocks.0.resnets.(\d)", r"output_blocks.\1.0"),
        (r"(?<!transformer_blocks.0.)norm1", "in_layers.0"),
        (r"(?<!transformer_blocks.0.)norm2", "out_layers.0"),
        (r"conv1", "in_layers.2"),
        (r"conv2", "out_layers.3"),
        (r"time_emb_proj", "emb_layers.1"),
        (r"conv_shortcut", "skip_connection"),
        (r"^", "model.diffusion_model."),
    ],
    "vae": [
        (r"conv_norm_out", "norm_out"),
        (r"(down|up)_blocks.0.resnets", r"\1.0.block"),
        (r"mid_block.resnets.0", "mid.block_1"),
        (r"mid_block.resnets.1", "mid.block_2"),
        (r"^", "first_stage_model."),
    ],
    "text_encoder": [(r"^", "cond_stage_model.transformer.text_model.")],
}


def one_level_pipeline():
    unet = UNet2DConditionModel(
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        block_out_channels=[32],
        layers_per_block=1,
        cross_attention_dim=32,
    )
    vae = AutoencoderKL(block_out_channels=[32], mid_block_add_attention=False)
    text = CLIPTextConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    scheduler = DDIMScheduler(clip_sample=False, steps_offset=1)
    return StableDiffusionPipeline(
        vae, CLIPTextModel(text), CLIPTokenizer(), unet, scheduler, None, None, None, False
    )


def test_a_checkpoint_file_gives_the_weights_and_config_the_rest(tmp_path):
    one_level_pipeline().save_pretrained(tmp_path / "config")
    original, checkpoint = one_level_pipeline(), {}
    for component, renames in RENAMES.items():
        for name, weight in original.components[component].state_dict().items():
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            checkpoint[name] = weight
    save_file(checkpoint, tmp_path / "model.safetensors")

    loaded = load_model(str(tmp_path / "model.safetensors"), config=str(tmp_path / "config"))

    assert type(loaded) is StableDiffusionPipeline
    for component in RENAMES:
        torch.testing.assert_close(
            loaded.components[component].state_dict(), original.components[component].state_dict()
        )
