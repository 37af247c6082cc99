import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import accel
from accel.store import Store
from tests.contract import small

row = pytest.mark.row


def start(*arguments):
    command = [sys.executable, small.__file__, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return json.loads(output)


@pytest.fixture
def fresh(pair, tmp_path):
    return lambda folder=tmp_path, **settings: pair(
        small.make, small.run, work_dir=folder, **settings
    )


@row("Interrupt a build, share a work folder between processes, or damage it")
def test_a_killed_build_and_then_two_processes_at_once(backend, tmp_path):
    assert start(backend, tmp_path, "die").wait(300) == -signal.SIGKILL
    assert list(tmp_path.rglob("*.partial"))
    racers = [start(backend, tmp_path) for _ in range(2)]
    assert sorted(map(finish, racers)) == [[0, 1, 1], [1, 0, 1]]
    assert not list(tmp_path.rglob("*.partial"))


@row("Interrupt a build, share a work folder between processes, or damage it")
@pytest.mark.parametrize("moment", ["capture.json", "builds", "checks"])
@pytest.mark.representative
def test_ctrl_c_and_then_again(fresh, tmp_path, monkeypatch, moment):
    write = Path.write_text

    def interrupted(path, *args, **kwargs):
        if moment in path.parts:
            raise KeyboardInterrupt
        return write(path, *args, **kwargs)

    models = fresh()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "write_text", interrupted)
        small.run(models.fast)
    assert not list(tmp_path.rglob("*.partial"))
    models.agree()


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "one bit flipped": lambda path: path.write_bytes(
        bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:]
    ),
    "removed": Path.unlink,
}


@row("Interrupt a build, share a work folder between processes, or damage it")
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.representative
def test_damaged_files_are_rebuilt_and_a_running_model_is_unharmed(fresh, tmp_path, damage):
    running = fresh()
    running.agree()
    for manifests in (False, True):
        for entry in Store(tmp_path).entries():
            for path in entry.path.iterdir():
                if (path.name == "manifest.json") == manifests:
                    DAMAGE[damage](path)
        models = fresh()
        models.agree()
        assert models.count("builds") == 1
    running.agree()


@row("Interrupt a build, share a work folder between processes, or damage it")
def test_a_copied_folder_serves_and_a_deleted_one_comes_back(fresh, tmp_path):
    fresh(tmp_path / "here").agree()
    shutil.move(tmp_path / "here", tmp_path / "there")
    models = fresh(tmp_path / "there")
    models.agree()
    assert (models.count("builds"), models.count("cache_hits")) == (0, 1)
    shutil.rmtree(tmp_path / "there")
    models.agree(rows=41)


@row("Interrupt a build, share a work folder between processes, or damage it")
def test_a_read_only_folder_serves_with_no_compiler(backend, tmp_path):
    folder, spare = tmp_path / "work", tmp_path / "spare"
    spare.mkdir()
    assert finish(start(backend, folder)) == [1, 0, 1]
    # Without these capabilities, permissions bind root too.
    bound = [shutil.which("setpriv"), "--bounding-set=-dac_override,-dac_read_search"]
    command = [
        *(bound if os.getuid() == 0 else ()),
        sys.executable,
        small.__file__,
        backend,
        folder,
    ]
    settings = {"TMPDIR": str(spare)} | ({"PATH": ""} if backend == "tvm" else {})

    def serve():
        subprocess.run(["chmod", "-R", "a-w", folder], check=True)
        before = sorted(folder.rglob("*"))
        try:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | settings)
            return finish(process)
        finally:
            subprocess.run(["chmod", "-R", "u+w", folder], check=True)
            assert sorted(folder.rglob("*")) == before and not list(spare.glob("accel-*"))

    assert serve() == [0, 1, 1]
    if backend == "tvm":
        shutil.rmtree(folder / "cache" / "builds")
        assert serve() == [1, 0, 1]


@row("Fill the disk")
@pytest.mark.representative
def test_a_full_disk(fresh, tmp_path, monkeypatch):
    def full(path, *args, **kwargs):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    models = fresh()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", full)
        with pytest.warns(accel.FallbackWarning, match="No space left.*accel cache prune"):
            models.agree()
    assert Store(tmp_path).entries() == []
    an_hour_later = time.monotonic() + 3600
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: an_hour_later)
        models.agree()
    assert models.count("compiled_calls") == 1
