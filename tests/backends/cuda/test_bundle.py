"""How a bundle's check treats faults. `make gpu-bundle-check` runs a real bundle."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest

from scripts.gpu_bundle import check

PARTS = """
import json, os, sys, time
_, file, part, *rest = sys.argv
def note(findings):
    with open(file, "w") as out:
        json.dump(findings, out)
if part == "contract" and "--deselect=first" not in rest:
    note({"first": {"outcome": "started"}})
    os.abort()
if part == "contract":
    note({"second": {"outcome": "passed"}})
elif rest == ["tvm"]:
    note({"first_seconds": 1})
    raise RuntimeError("an illegal address")
elif rest == ["tvm-own-kernels"]:
    note({"error": float("nan")})
elif rest == ["torch.compile"]:
    time.sleep(600)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    with tarfile.open(tmp_path / check.ARCHIVE, "w:xz") as archive:
        archive.add(tmp_path / "parts.py", "scripts/gpu_bundle/parts.py")
    manifest = dict(python="{}.{}".format(*sys.version_info), cases=["sd15"], tests="")
    (tmp_path / check.MANIFEST).write_text(json.dumps(manifest))
    command = sys.executable, "-S", shutil.copy(check.__file__, tmp_path)
    return lambda *flags: subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True)


def test_the_check_goes_on_after_a_fault(run, tmp_path):
    assert run("--only", "*/tvm*", "*/tiles", "contract").returncode == 1
    found = json.loads((tmp_path / "gpu-check.json").read_bytes())
    assert found["sd15/tvm"]["first_seconds"] == 1 and "illegal" in found["sd15/tvm"]["output"]
    assert "differs" in found["sd15/tvm-own-kernels"]["fault"] and found["sd15/tiles"] == {}
    assert [x["outcome"] for x in found["contract"]["tests"].values()] == ["started", "passed"]
    assert found["contract"]["fault"]


def test_the_check_keeps_to_its_time(run, tmp_path):
    assert run("--only", "*/torch.compile", "*/inductor", "--seconds", "2").returncode == 1
    found = json.loads((tmp_path / "gpu-check.json").read_bytes())
    assert found["sd15/torch.compile"]["fault"] and "no time" in found["sd15/inductor"]["fault"]


def test_an_unknown_part(run):
    assert b"matches none of the parts: sd15/eager" in run("--only", "sd16/*").stderr
