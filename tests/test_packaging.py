"""An editable install hides what a wheel leaves out, so these tests look inside a real one."""

import configparser
import pkgutil
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "accel", ROOT / "backends" / "accel_backends"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # setuptools writes into the tree that it builds, and reuses what it finds there.
    source = tmp_path_factory.mktemp("source")
    for folder in ("accel", "backends", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)
    (path,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_wheel_holds_every_module_and_type_marker_and_nothing_else(wheel):
    expected = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in [*package.rglob("*.py"), package / "py.typed"]
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_every_entry_point_resolves(wheel):
    (name,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
    groups = configparser.ConfigParser()
    groups.read_string(wheel.read(name).decode())
    assert {"eager", "tvm"} <= set(groups["accel.backends"])
    for target in [groups["console_scripts"]["accel"], *groups["accel.backends"].values()]:
        assert callable(pkgutil.resolve_name(target))
