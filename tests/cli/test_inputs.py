"""Pictures, LoRAs, variants and chat templates on the command line."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file
from transformers import AutoTokenizer

from accel.cli import main
from accel.cli.loading import load_picture
from tests import models
from tests.cli.test_transformers import continuation
from tests.contract.pairs import lora_weights

DRAW = "--backend eager --strict --prompt fox --steps 2 --seed 1 --out out.png"


def noise(size, mode="RGB"):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def assert_drawn_by(pipe, **arguments):
    seeded = torch.Generator().manual_seed(1)
    (expected,) = pipe("fox", num_inference_steps=2, generator=seeded, **arguments).images
    assert np.abs(np.int16(Image.open("out.png")) - np.int16(expected)).max() <= 1


def test_img2img_starts_from_the_picture_and_compile_builds_the_encoder(run, reports):
    noise((32, 32), "RGBA").save("in.png")
    run("compile sd --backend eager --steps 2 --image in.png")
    run(f"generate sd {DRAW} --image in.png --strength 0.6")
    assert (reports()["vae.encoder"].builds, reports()["vae.encoder"].compiled_calls) == (0, 1)
    pipe = diffusers.AutoPipelineForImage2Image.from_pretrained("sd")
    assert_drawn_by(pipe, image=noise((32, 32)), strength=0.6)


def test_inpainting_with_a_lora_and_a_variant(run):
    pipe = models.stable_diffusion()
    pipe.save_pretrained("variants", variant="ema")
    save_file(lora_weights(pipe.unet, "unet", ["to_q", "to_v"], seed=1), "lora.safetensors")
    noise((32, 32)).save("in.png"), noise((32, 32), "1").save("mask.png")
    flags = "--image in.png --mask mask.png --lora lora.safetensors --variant ema"
    run(f"generate variants {DRAW} {flags}")
    pipe.load_lora_weights("lora.safetensors")
    pictures = dict(image=noise((32, 32)), mask_image=Image.open("mask.png"), width=32, height=32)
    assert_drawn_by(diffusers.AutoPipelineForInpainting.from_pipe(pipe), **pictures)


def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path):
    exif, grey = Image.Exif(), noise((24, 16), "L")
    exif[ExifTags.Base.Orientation] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(np.uint16(grey) * 257).save(tmp_path / "deep.png")
    for name in ("turned.png", "deep.png"):
        assert np.abs(np.int16(load_picture(tmp_path / name))[..., 0] - grey).max() <= 1


def test_chat_puts_the_prompt_in_the_template(run):
    shutil.copytree("lm", "chatty")
    tokenizer = AutoTokenizer.from_pretrained("lm")
    tokenizer.chat_template = "[{{ messages[0].content }}]{{ '>' if add_generation_prompt }}"
    tokenizer.save_pretrained("chatty")
    flags = "--backend eager --new-tokens 4 --chat --truncate 3"
    printed = run(f"generate chatty {flags} --prompt foxes")
    assert printed == continuation("[fox]>", max_new_tokens=4) + "\n"


def test_an_empty_text_gets_a_hint_and_the_run_ends_with_its_time(run, monkeypatch, capsys):
    monkeypatch.setattr("accel.cli.generate._texts", lambda *_: [""])
    assert main(["generate", "lm", "--prompt", "fox"]) == 0
    *_, hint, time = capsys.readouterr().err.splitlines()
    assert "ended its text at once" in hint and "generated in" in time


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate lm --prompt fox --chat", "has no chat template"),
        ("generate lm --prompt fox --lora sd", "takes no LoRA"),
        ("generate lm --prompt fox --image in.png", "takes no image"),
        ("generate ddpm --out x --image in.png", "no img2img pipeline"),
        ("generate sd --prompt fox --out x --chat", "takes no chat"),
        ("generate sd --prompt fox --out x --mask in.png", "Give --image"),
        ("generate sd --prompt fox --out x --image sd/model_index.json", "Cannot read the picture"),
        ("generate sd --prompt fox --out x --lora in.png", "Cannot load the LoRA"),
        ("generate sd --prompt fox --out x --variant fp8", "fp8"),
    ],
)
def test_a_mistake_gets_a_message(run, command, message):
    noise((32, 32)).save("in.png")
    assert message in run(command, status=1).partition("accel: error: ")[2]


def test_doctor_names_tvm_and_its_instruction_set(run):
    lines = {line[:18].strip(): line[19:] for line in run("doctor").splitlines()}
    assert lines["tvm"][0].isdigit() and lines["instruction set"].startswith(("avx", "none"))
