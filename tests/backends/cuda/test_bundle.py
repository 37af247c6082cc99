"""The offline form of `make gpu-check`."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from torch import nn

from accel.store import Store
from accel.tools.survey import survey
from scripts import gpu_bundle, gpu_bundle_check
from tests.backends.cuda import simulator
from tests.backends.cuda.harness import RTX_3070, randn_fp16

ON_THE_SIMULATOR = """
import sys
import check
from simulator.driver import Driver

gpu = Driver(86)
check.driver.library = lambda: gpu.library
sys.exit(check.main())
"""


def installed_with(name):
    """The top-level files and folders of a distribution, and of all that it requires."""
    found = metadata.distribution(name)
    paths = {Path(found.locate_file(file.parts[0])) for file in found.files}
    for each in map(Requirement, found.requires or []):
        if not each.marker or each.marker.evaluate({"extra": ""}):
            paths |= installed_with(each.name)
    return {path for path in paths if path.name not in ("..", "__pycache__")}


@pytest.fixture
def python(tmp_path):
    """Runs a new environment's Python, which has PyTorch, NumPy and the simulator but no accel."""
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for path in {*installed_with("torch"), *installed_with("numpy"), Path(*simulator.__path__)}:
        (site / path.name).symlink_to(path)
    settings = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def run(folder, *arguments):
        command = [home / "bin" / Path(sys.executable).name, *arguments]
        return subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)

    assert "No module named 'accel'" in run(tmp_path, "-c", "import accel").stderr
    return run


@torch.no_grad()
def test_a_bundle_checks_its_builds_without_the_checkout(nvcc, no_gpu, python, tmp_path):
    layers = nn.Linear(96, 96), nn.Softmax(-1), nn.Linear(96, 24)
    model, out = nn.Sequential(*layers).half().eval(), tmp_path / "out"
    [(context, _)] = survey(model, {"input": randn_fp16(5, 96)}, None, Store(tmp_path / "work"))
    [folder] = gpu_bundle.write([context], RTX_3070, out)
    needs = gpu_bundle.needs(folder)
    assert needs["on tensor cores"] and needs["PyTorch steps"]
    assert (folder / gpu_bundle_check.CALL).stat().st_size < model[0].weight.nbytes

    run = python(out, "check.py")
    assert run.returncode == 1 and run.stderr.startswith("This needs an NVIDIA GPU"), run.stderr

    run = python(out, "-c", ON_THE_SIMULATOR, "--repeats", "1")
    assert run.returncode == 0, run.stderr
    *_, milliseconds, _, error = run.stdout.split()
    assert 0 < float(error) < 2e-3 and float(milliseconds) > 0
