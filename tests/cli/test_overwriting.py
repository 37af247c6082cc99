"""No command replaces a file that accel did not write, unless it is told to."""

from pathlib import Path

import pytest

import accel
from tests.benchmarking.test_results import STORED

COMMANDS = {
    "bench resnet --json a.json": "a.json",
    "bench resnet --csv a.csv": "a.csv",
    "bench resnet --chart a.svg": "a.svg",
    "profile resnet --no-compile --runs 1 --size 32x32 --trace a.json": "a.json",
    "export resnet --size 32x32 --format relax --out .": "model.safetensors",
}


@pytest.mark.parametrize(("command", "name"), COMMANDS.items())
def test_the_users_file_needs_the_flag_and_ours_does_not(run, monkeypatch, command, name):
    (file := Path(name)).write_text("mine")
    file.chmod(0o640)
    monkeypatch.setattr(accel, "benchmark", lambda *_, **__: pytest.fail("the work began"))
    error = run(command, status=1).splitlines()[-1]
    assert f"{name} exists" in error and "--overwrite" in error and file.read_text() == "mine"

    # A row of the stored results failed, which would be an error of its own.
    results = accel.Benchmark.load(STORED)
    del results.rows[1:]
    monkeypatch.setattr(accel, "benchmark", lambda *_, **__: results)
    run(f"{command} --overwrite")
    first = file.stat().st_ino
    run(command)
    assert file.stat().st_ino != first and file.stat().st_mode & 0o777 == 0o640


def test_dumped_ir_goes_beside_what_is_there(run):
    Path("ir").mkdir()
    for name in ("plan.json", "0_imported.py"):
        Path("ir", name).write_text("mine")
    run("compile resnet --backend tvm --size 32x32 --option dump_ir=ir --work-dir builds")
    assert [file.read_text() for file in Path("ir").glob("*.*")] == ["mine"] * 2
    assert len(list(Path("ir").glob("*/plan.json"))) == 1
