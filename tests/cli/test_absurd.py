"""A call that cannot work gets one line with the cause and the remedy, before the work."""

from pathlib import Path

import pytest
import transformers

from accel.cli import main
from accel.store import Store
from accel.support import memory
from tests import models

COMMANDS = ["generate --out out", "compile", "tune", "export --out out", "bench", "profile"]


def last_line(run, command):
    line = run(f"{command} --work-dir builds", status=1).splitlines()[-1]
    assert line.startswith("accel: error: ")
    assert "builds" not in {entry.kind for entry in Store("builds").entries()}
    return line


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sd --steps 1000", "DDIMScheduler takes at most 999 steps, not 1000. Use fewer."),
        ("sd --size 800000x800000", "GiB is free. Use a smaller size or batch."),
        (f"ddpm --batch {2**62}", "GiB is free. Use a smaller size or batch."),
        ("lm --batch 10000000000 --new-tokens 1", "Use a smaller batch, or fewer tokens or beams."),
        ("lm --beams 10000000000 --new-tokens 1", "Use a smaller batch, or fewer tokens or beams."),
    ],
)
def test_every_command_refuses(run, command, arguments, message):
    prompt = "--prompt fox" if "generate" in command and "ddpm" not in arguments else ""
    assert last_line(run, f"{command} {arguments} {prompt}").endswith(message)


@pytest.mark.parametrize("command", COMMANDS[1:])
def test_an_image_model_gets_no_absurd_input(run, command):
    assert "out of memory" in last_line(run, f"{command} resnet --size 8000000000x8000000000")


@pytest.mark.parametrize("command", COMMANDS[1:])
def test_a_size_that_the_model_rejects(run, command, recwarn):
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.ViTConfig(**sizes, image_size=32)
    models.seeded(transformers.ViTModel)(config).save_pretrained("vit")
    assert "doesn't match model (32*32)" in last_line(run, f"{command} vit --size 64x64")


@pytest.mark.parametrize("command", ["generate --prompt fox --out out", "compile", "profile"])
def test_a_decoder_with_no_room_says_so_before_the_first_step(run, monkeypatch, command):
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda: 25 * 2**20)
    line = last_line(run, f"{command} sd --size 256x256 --guidance 1")
    assert "vae.decoder (1x4x128x128) needs about" in line


def test_a_row_of_a_prompt_file_is_named(run):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "steps": 1000}')
    assert "rows.jsonl, line 2: " in last_line(run, "generate sd --prompts rows.jsonl --out out")
    Path("rows.jsonl").write_text(f'{{"prompt": "a", "batch": {"9" * 5000}}}')
    assert "line 1: a number has" in last_line(run, "generate sd --prompts rows.jsonl --out out")


@pytest.mark.parametrize("flag", ["--batch", "--steps", "--beams", "--new-tokens", "--truncate"])
@pytest.mark.parametrize("value", ["0", "-1", "1.5", str(2**63), "9" * 5000], ids=lambda x: x[:20])
def test_a_count_out_of_range_gets_one_line(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compile", "model", flag, value])
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"accel compile: error: argument {flag}: expected a ")
