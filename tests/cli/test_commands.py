import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from accel.store import Store
from tests import models


def pixels(picture):
    return np.asarray(picture, dtype=int)


def settings(path):
    return json.loads(Image.open(path).text["accel"])


def test_compile_builds_all_that_generate_needs_for_the_eager_picture(run, reports):
    assert "unet" in run("compile ddpm --backend tvm --strict")
    assert run("generate ddpm --backend tvm --strict --steps 3 --seed 5 --out a.png") == "a.png\n"

    record = reports()["unet"]
    assert (record.backend, record.builds, record.compiled_calls) == ("tvm", 0, 3)
    eager = models.ddpm()(num_inference_steps=3, generator=torch.Generator().manual_seed(5))
    assert np.abs(pixels(Image.open("a.png")) - pixels(eager.images[0])).max() <= 2


def test_each_row_of_a_prompt_file_is_drawn_with_its_own_settings(run):
    Path("rows.jsonl").write_text(
        '{"prompt": "a fox", "size": "32x16", "seed": 1}\n{"prompt": "a heron", "batch": 2}\n'
    )
    printed = run("generate sd --backend eager --prompts rows.jsonl --steps 2 --out pictures")
    first, second, third = printed.split()
    assert Image.open(first).size == (32, 16)
    assert settings(first) == {"prompt": "a fox", "width": 32, "height": 16, "steps": 2, "seed": 1}
    assert settings(second)["prompt"] == "a heron"
    assert (pixels(Image.open(second)) != pixels(Image.open(third))).any()


def test_the_recorded_seed_draws_the_picture_again(run):
    run("generate ddpm --backend eager --steps 2 --out a.png")
    run(f"generate ddpm --backend eager --steps 2 --seed {settings('a.png')['seed']} --out b.png")
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()


def test_compile_builds_only_the_named_components(run, reports):
    run("compile sd --backend eager --components unet,vae.decoder --work-dir builds")
    assert {name: record.builds for name, record in reports().items()} == {
        "unet": 1,
        "vae.decoder": 1,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./absent", "does not exist"),
        ("empty", "model_index.json"),
        ("junk.safetensors", "Cannot load junk.safetensors"),
        ("ddpm --config sd", "only for a single checkpoint file"),
        ("ddpm --device abacus", "Cannot use the device 'abacus'"),
        ("ddpm --backend tmv", "tvm"),
        ("ddpm --backend tvm --target abacus", "abacus"),
        ("ddpm --precision fp4", "fp32"),
        ("ddpm --components vae", "unet"),
        ("ddpm --backend tvm --option speed=11", "speed"),
        ("ddpm --work-dir junk.safetensors/builds", "junk.safetensors/builds"),
        ("ddpm --out junk.safetensors/a.png", "Cannot write to"),
        ("ddpm --prompt fox", "takes no prompt"),
        ("ddpm --size 64x64", "takes no size"),
        ("ddpm --steps 5000", "at most 1000 steps"),
        ("ddpm --batch 99999999999999", "out of memory"),
        ("sd", "needs a prompt"),
        ("sd --prompts absent.txt", "Cannot read absent.txt"),
    ],
)
def test_a_mistake_gets_a_message_and_no_picture(run, arguments, message):
    Path("empty").mkdir()
    Path("junk.safetensors").write_text("not a checkpoint")
    error = run(f"generate --backend eager --out pictures {arguments}", status=1)
    assert message in error.partition("accel: error: ")[2]
    assert not list(Path().glob("pictures/*"))


def test_doctor_lists_the_backends_and_fails_on_a_bad_work_folder(run):
    facts = [line.split() for line in run("doctor").splitlines()]
    assert ["backend", "tvm", "available"] in facts
    Path("file").touch()
    assert "file/builds" in run("doctor --work-dir file/builds", status=1)


def test_cache_lists_builds_and_prunes_only_what_does_not_fit(run):
    assert run("cache list --work-dir builds") == "0 entries (0 B) in builds\n"
    run("compile ddpm --backend eager --work-dir builds")
    entries = Store(Path("builds")).entries()
    assert entries
    listing = run("cache list --work-dir builds")
    assert all(entry.description in listing for entry in entries)

    assert "Removed 0 entries" in run("cache prune --max-size 1G --work-dir builds")
    assert "kept 0 entries" in run("cache prune --max-size 0 --work-dir builds")
    assert not any(entry.path.exists() for entry in entries)
