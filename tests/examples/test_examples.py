import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import accel
from tests import models

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run an example as a script, and return the report of the pipeline that it compiled."""
    monkeypatch.chdir(tmp_path)
    pipes, compile_ = [], accel.compile
    monkeypatch.setattr(accel, "compile", lambda *a, **k: pipes.append(compile_(*a, **k)))

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return accel.report(pipes[-1])

    return run


def test_demo_draws_the_same_grid_twice_and_compares(run, capsys):
    models.ddpm().save_pretrained("model")
    unet = run("demo.py", "--model", "model", "--side", "1", "--steps", "4")["unet"]

    assert (unet.backend, unet.compiled_calls, unet.eager_calls) == ("tvm", 5, 0)
    eager, compiled = np.hsplit(np.asarray(Image.open("work_dirs/demo.png"), dtype=int), 2)
    assert np.abs(eager - compiled).mean() < 1
    printed = capsys.readouterr().out
    assert float(re.search(r"speed-up +(\S+)x", printed)[1]) > 0
    assert 0 < float(re.search(r"difference +(\S+)", printed)[1]) < 0.05


def test_mt_fuji_takes_fifty_compiled_steps(run):
    models.stable_diffusion().save_pretrained("model")
    report = run("mt_fuji.py", "model")

    assert report["unet"].compiled_calls >= 50
    assert {(record.backend, record.eager_calls) for record in report.values()} == {("tvm", 0)}
    assert np.asarray(Image.open("work_dirs/mt_fuji.png")).std() > 0


def test_mt_fuji_explains_a_missing_checkpoint(run):
    with pytest.raises(SystemExit, match="does not exist"):
        run("mt_fuji.py", "absent.safetensors")


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize(
    ("make", "command"),
    [
        (models.ddpm, "demo.py --side 1 --model model"),
        (models.stable_diffusion, "mt_fuji.py model"),
    ],
)
def test_only_our_own_picture_is_replaced_unasked(run, make, command, name):
    arguments = [*command.split(), "--backend", "eager", "--out", name, "--steps"]
    models.photo().save(name)
    mine = Path(name).read_bytes()
    with pytest.raises(SystemExit, match=f"{name} exists.*--overwrite"):
        run(*arguments, "1")  # There is no model yet.
    assert Path(name).read_bytes() == mine

    make().save_pretrained("model")
    run(*arguments, "1", "--overwrite")
    first = Path(name).read_bytes()
    run(*arguments, "2")
    assert mine != first != Path(name).read_bytes()


def test_the_demo_knows_its_picture_without_the_mark(run):
    models.ddpm().save_pretrained("model")
    arguments = ["--model", "model", "--backend", "eager", "--steps", "1", "--out", "a.png"]
    run("demo.py", *arguments, "--side", "1")
    Image.fromarray(np.asarray(Image.open("a.png"))).save("a.png")
    run("demo.py", *arguments, "--side", "2")
    assert Image.open("a.png").height == 2 * 16 * 4 + 16


@pytest.mark.parametrize(
    ("make", "command", "message"),
    [
        (models.ddpm, "demo.py --side 1000000 --model model", "out of memory"),
        (models.ddpm, "demo.py --steps 1001 --model model", "at most 1000 steps"),
        (models.stable_diffusion, "mt_fuji.py model --steps 1000", "at most 999 steps"),
    ],
)
def test_an_absurd_call_gets_a_message(run, make, command, message):
    make().save_pretrained("model")
    with pytest.raises(SystemExit, match=message):
        run(*command.split())
