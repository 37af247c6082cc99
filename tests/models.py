"""Real diffusers and transformers classes at small sizes, with seeded weights."""

import functools

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import pre_tokenizers

TEXT_WIDTH = 32


def seeded(make):
    """Call with `seed=` to get another checkpoint of the same architecture."""

    @functools.wraps(make)
    def wrapper(*args, seed=0, **kwargs):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = make(*args, **kwargs)
        if isinstance(model, torch.nn.Module):
            return model.eval()
        for part in model.components.values():
            if isinstance(part, torch.nn.Module):
                part.eval()
        model.set_progress_bar_config(disable=True)
        return model

    return wrapper


def tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{x}</w>" for x in letters)]
    vocab = {token: number for number, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)


@seeded
def clip(cls=transformers.CLIPTextModel, **changes):
    config = dict(
        vocab_size=514,
        hidden_size=TEXT_WIDTH,
        intermediate_size=64,
        projection_dim=TEXT_WIDTH,
        num_attention_heads=2,
        num_hidden_layers=2,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    return cls(transformers.CLIPTextConfig(**config | changes))


@seeded
def t5():
    config = transformers.T5Config(
        vocab_size=514, d_model=TEXT_WIDTH, d_kv=16, d_ff=64, num_layers=2, num_heads=2
    )
    return transformers.T5EncoderModel(config)


_UNET = dict(
    block_out_channels=(32, 64),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    cross_attention_dim=TEXT_WIDTH,
    attention_head_dim=4,
    norm_num_groups=8,
)


@seeded
def unet(**changes):
    config = _UNET | dict(sample_size=16, up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"))
    return diffusers.UNet2DConditionModel(**config | changes)


@seeded
def controlnet():
    model = diffusers.ControlNetModel(**_UNET, conditioning_embedding_out_channels=(16, 32))
    for parameter in model.parameters():  # A new ControlNet is all zeros at its ends.
        if parameter.ndim == 4 and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@seeded
def vae(**changes):
    config = dict(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=8,
        sample_size=32,
        scaling_factor=1.0,
    )
    return diffusers.AutoencoderKL(**config | changes)


def ddim(**changes):
    config = dict(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)
    return diffusers.DDIMScheduler(**config | changes, clip_sample=False, steps_offset=1)


def _seed():
    return torch.initial_seed()


@seeded
def stable_diffusion(cls=diffusers.StableDiffusionPipeline, **parts):
    makers = dict(vae=vae, text_encoder=clip, unet=unet)
    defaults = {name: make(seed=_seed()) for name, make in makers.items() if name not in parts}
    extras = dict(safety_checker=None, feature_extractor=None, requires_safety_checker=False)
    return cls(**dict(tokenizer=tokenizer(), scheduler=ddim()) | defaults | parts, **extras)


def stable_diffusion_2():
    return stable_diffusion(
        unet=unet(use_linear_projection=True, upcast_attention=True, attention_head_dim=(2, 4)),
        text_encoder=clip(hidden_act="gelu"),
        scheduler=ddim(prediction_type="v_prediction"),
    )


@seeded
def stable_diffusion_xl():
    return diffusers.StableDiffusionXLPipeline(
        vae=vae(force_upcast=True),
        text_encoder=clip(),
        text_encoder_2=clip(transformers.CLIPTextModelWithProjection, hidden_act="gelu", seed=1),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        unet=unet(
            use_linear_projection=True,
            transformer_layers_per_block=(1, 2),
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=6 * 8 + TEXT_WIDTH,
            cross_attention_dim=2 * TEXT_WIDTH,
        ),
        scheduler=diffusers.EulerDiscreteScheduler.from_config(ddim().config),
        add_watermarker=False,
    )


def _flow_vae():
    return vae(shift_factor=0.06, use_quant_conv=False, use_post_quant_conv=False)


@seeded
def stable_diffusion_3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        patch_size=2,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        caption_projection_dim=32,
        joint_attention_dim=2 * TEXT_WIDTH,
        pooled_projection_dim=2 * TEXT_WIDTH,
        qk_norm="rms_norm",
    )
    t5_config = t5().config
    t5_config.d_model = 2 * TEXT_WIDTH
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_flow_vae(),
        text_encoder=clip(transformers.CLIPTextModelWithProjection),
        text_encoder_2=clip(transformers.CLIPTextModelWithProjection, seed=1),
        text_encoder_3=transformers.T5EncoderModel(t5_config),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        tokenizer_3=tokenizer(),
    )


@seeded
def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(4, 4, 8),
        guidance_embeds=True,
    )
    return diffusers.FluxPipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_flow_vae(),
        text_encoder=clip(),
        text_encoder_2=t5(),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
    )


@seeded
def ddpm(cls=diffusers.DDPMPipeline):
    model = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=16,
        norm_num_groups=8,
    )
    return cls(unet=model, scheduler=diffusers.DDPMScheduler())


def photo(seed=0, size=32):
    pixels = np.random.default_rng(seed).integers(0, 256, (size // 4, size // 4, 3), np.uint8)
    return Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC)


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


@seeded
def language_model(kind="llama", **changes):
    """Large weights, so that each token depends clearly on those before it."""
    config = dict(vocab_size=200, hidden_size=48, num_hidden_layers=2, num_attention_heads=4)
    config |= dict(initializer_range=0.15, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    if kind not in ("gpt2", "bloom"):
        config |= dict(intermediate_size=80, num_key_value_heads=2, head_dim=12)
    settings = transformers.AutoConfig.for_model(kind, **config | changes)
    return transformers.AutoModelForCausalLM.from_config(settings)
