"""Without nvcc, a user's tests say what they skip, and CI fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def without_nvcc(tmp_path):
    for tool in ("bash", "dirname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    settings = {"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path), "PYTHON": sys.executable}
    return lambda *command: subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )


def test_ci_fails_at_once(without_nvcc):
    run = without_nvcc(ROOT / ".ci" / "run")
    assert run.returncode == 1 and run.stderr.startswith("The CUDA tests need nvcc")


def test_the_tests_pass_and_say_what_they_skip(without_nvcc):
    run = without_nvcc(sys.executable, "-m", "pytest", "tests/backends/cuda/test_bundle.py")
    assert run.returncode == 0 and "building for a GPU needs nvcc" in run.stdout
