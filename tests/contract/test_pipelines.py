import functools

import diffusers
import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from PIL import Image

import accel
from tests import models
from tests.contract.pairs import TOLERANCE, distance, draw

row = pytest.mark.row


def assert_all_ran(pair, idle=("vae.encoder",)):
    records = accel.report(pair.fast)
    assert [name for name, record in records.items() if not record.compiled_calls] == list(idle)
    assert all((record.library_share or 0) < 0.05 for record in records.values())
    return set(records)


@row("Stable Diffusion 1.5")
@pytest.mark.representative
@pytest.mark.parametrize(("precision", "tolerance"), [("auto", TOLERANCE), ("fp32", 1e-4)])
def test_stable_diffusion(pair, precision, tolerance):
    pipes = pair(models.stable_diffusion, draw, precision=precision)
    pipes.agree(tolerance)
    pipes.agree(tolerance, prompt="a dog", negative_prompt="blurry")
    assert assert_all_ran(pipes) == {"unet", "text_encoder", "vae.encoder", "vae.decoder"}
    assert accel.report(pipes.fast)["unet"].error < tolerance


@row("Stable Diffusion 1.5")
def test_the_safety_checker(pair):
    @models.seeded
    def make():
        vision = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2)
        vision |= dict(num_hidden_layers=1, image_size=32, patch_size=8)
        checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision))
        pipe = models.stable_diffusion()
        extractor = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
        pipe.register_modules(safety_checker=checker, feature_extractor=extractor)
        return pipe

    pipes = pair(make, draw)
    pipes.agree()
    assert "safety_checker.vision_model" in assert_all_ran(pipes)


@row("Stable Diffusion 2.1")
def test_stable_diffusion_2(pair):
    pipes = pair(models.stable_diffusion_2, draw)
    pipes.agree()
    assert_all_ran(pipes)


@row("SDXL")
def test_sdxl(pair):
    pipes = pair(models.stable_diffusion_xl, draw)
    pipes.agree()
    pipes.agree(prompt_2="a dog", original_size=(64, 48), crops_coords_top_left=(8, 0))
    assert "text_encoder_2" in assert_all_ran(pipes)
    assert pipes.loads("unet") == 1


@row("img2img")
def test_img2img(pair):
    make = functools.partial(models.stable_diffusion, diffusers.StableDiffusionImg2ImgPipeline)
    pipes = pair(make, draw)
    pipes.agree(image=models.photo(), strength=0.5, num_inference_steps=4)
    assert_all_ran(pipes, idle=())


@row("Inpainting")
@pytest.mark.parametrize("channels", [4, 9])
def test_inpainting(pair, channels):
    def make():
        unet = models.unet(in_channels=channels)
        return models.stable_diffusion(diffusers.StableDiffusionInpaintPipeline, unet=unet)

    mask = Image.new("L", (32, 32))
    mask.paste(255, (8, 8, 24, 24))
    pipes = pair(make, draw)
    pipes.agree(image=models.photo(), mask_image=mask)
    assert_all_ran(pipes, idle=())


@row("ControlNet")
@pytest.mark.parametrize("count", [1, 2])
def test_controlnet_with_a_scale_that_changes_each_step(pair, count):
    def each(make):
        return make(0) if count == 1 else [make(number) for number in range(count)]

    def make():
        nets = each(lambda seed: models.controlnet(seed=seed))
        return models.stable_diffusion(diffusers.StableDiffusionControlNetPipeline, controlnet=nets)

    run = functools.partial(draw, image=each(models.photo), num_inference_steps=3)
    pipes = pair(make, functools.partial(run, control_guidance_end=0.7))
    pipes.agree(controlnet_conditioning_scale=each(lambda number: 1.0))
    pipes.agree_on_change(controlnet_conditioning_scale=each(lambda number: 0.3 + number / 4))
    assert pipes.loads("controlnet") == 1
    pipes.agree_on_change(controlnet_conditioning_scale=each(lambda number: 1.5), guess_mode=True)
    assert "controlnet" in assert_all_ran(pipes)


@row("Stable Diffusion 3")
def test_stable_diffusion_3(pair):
    pipes = pair(models.stable_diffusion_3, functools.partial(draw, max_sequence_length=16))
    pipes.agree()
    skipping = dict(skip_layer_guidance_start=-1.0, skip_layer_guidance_stop=1.0)
    pipes.agree_on_change(skip_guidance_layers=[0], skip_layer_guidance_scale=30.0, **skipping)
    assert {"transformer", "text_encoder_3"} < assert_all_ran(pipes)


@row("Flux")
def test_flux(pair):
    pipes = pair(models.flux, functools.partial(draw, height=32, width=32, max_sequence_length=16))
    pipes.agree()
    pipes.agree(guidance_scale=7.0, prompt="a dog")
    assert {"transformer", "text_encoder_2"} < assert_all_ran(pipes)
    assert pipes.loads("transformer") == 1


@row("DDPM and DDIM")
@pytest.mark.parametrize("cls", [diffusers.DDPMPipeline, diffusers.DDIMPipeline])
def test_unconditional(pair, cls):
    def run(pipe):
        generator = torch.Generator().manual_seed(0)
        return pipe(num_inference_steps=10, generator=generator, output_type="np").images - 0.5

    pipes = pair(functools.partial(models.ddpm, cls), run)
    # An untrained model magnifies any rounding over the steps, so the bar is eager bf16's error.
    exact = run(pipes.plain)
    with torch.autocast("cpu", torch.bfloat16):
        sixteen_bit = run(pipes.plain)
    assert distance(run(pipes.fast), exact) < distance(sixteen_bit, exact)
    assert pipes.count("compiled_calls") == 10


@row("Loaded in bf16 or fp16")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [models.stable_diffusion, models.stable_diffusion_xl])
def test_sixteen_bit_pipelines_are_as_close_to_fp32_as_eager(pair, make, dtype, tmp_path):
    make().to(dtype=dtype).save_pretrained(tmp_path)

    def load(dtype=dtype):
        pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=dtype)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def run(pipe):
        noise = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
        return draw(pipe, latents=noise.to(pipe.unet.dtype))

    pipes, exact = pair(load, run), run(load(torch.float32))
    eager, result = run(pipes.plain), run(pipes.fast)
    assert result.dtype == eager.dtype
    # The reference backend rounds as often as eager does, so either may come out ahead.
    bar = distance(eager.float(), exact) * (1.5 if pipes.backend == "eager" else 1)
    assert distance(result.float(), exact) <= max(bar, TOLERANCE)
    loads = pipes.loads()
    assert torch.equal(run(pipes.fast), result)  # SDXL has cast its fp16 VAE there and back.
    pipes.assert_no_new_build(loads)
    assert_all_ran(pipes)


@pytest.mark.row("Any other `torch.nn.Module`")
def test_resnet_50(pair):
    pixels = torch.from_numpy(np.array(models.photo(size=96))).permute(2, 0, 1)[None] / 127.5 - 1
    load = transformers.AutoModelForImageClassification.from_pretrained
    classifiers = pair(lambda: load("microsoft/resnet-50"), torch.no_grad()(lambda m: m(pixels)))
    classifiers.agree()
    assert not accel.report(classifiers.fast)["model"].library_share
