"""An editable install hides what a wheel leaves out, so these tests look inside a real one."""

import configparser
import os
import pkgutil
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import models

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
import sys
import accel, accel_backends, diffusers

assert all(package.__file__.startswith(sys.argv[1]) for package in (accel, accel_backends))
pipe = diffusers.DiffusionPipeline.from_pretrained("model")
accel.compile(pipe, backend="tvm", strict=True)(num_inference_steps=2)
print(accel.report(pipe)["unet"].compiled_calls)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    # setuptools writes into the tree that it builds, and reuses what it finds there.
    source = tmp_path_factory.mktemp("source")
    for folder in ("accel", "backends", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    return source


@pytest.fixture(scope="module")
def wheel(source):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)
    (path,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def install(requirement, site):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement]
    subprocess.run(pip, check=True)


def test_wheel_holds_every_module_and_type_marker_and_nothing_else(source, wheel):
    expected = {
        path.relative_to(package.parent).as_posix()
        for package in [source / "accel", source / "backends" / "accel_backends"]
        for path in [*package.rglob("*.py"), package / "py.typed"]
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_every_entry_point_resolves(wheel):
    (name,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
    groups = configparser.ConfigParser()
    groups.read_string(wheel.read(name).decode())
    assert {"eager", "inductor", "ipex", "tvm"} <= set(groups["accel.backends"])
    for target in [groups["console_scripts"]["accel"], *groups["accel.backends"].values()]:
        assert callable(pkgutil.resolve_name(target))


def test_the_installed_wheel_compiles_a_pipeline_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    install(wheel.filename, site)
    models.ddpm().save_pretrained(tmp_path / "model")
    compiled_calls = subprocess.check_output(
        [sys.executable, "-c", MAIN_JOB, site],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
    )
    assert int(compiled_calls) == 2


def test_a_git_url_installs_the_same_files_as_the_wheel(source, wheel, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        subprocess.run([*git, *command], cwd=source, check=True)
    install(f"git+{source.as_uri()}", tmp_path)
    for name in wheel.namelist():
        if ".dist-info/" not in name:
            assert (tmp_path / name).read_bytes() == wheel.read(name)
