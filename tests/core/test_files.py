import errno
import os
import subprocess
import sys

import pytest

from accel import AccelError
from accel.tools import files


def is_ours(file):
    return file.read_bytes().decode().startswith("ours")


def write(path, content=b"ours, later", overwrite=False):
    return files.write(path, [content], is_ours, overwrite)


def test_a_write_that_fails_leaves_the_earlier_file_and_nothing_else(tmp_path):
    def until_the_disk_is_full():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    file = write(tmp_path / "results.json", b"ours")
    with pytest.raises(AccelError, match="No space left"):
        files.write(file, until_the_disk_is_full(), is_ours, False)
    assert file.read_bytes() == b"ours" and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("content", [b"theirs", b"\xff is more than the recogniser can read"])
@pytest.mark.parametrize("name", ["notes", "link"])
def test_another_file_is_replaced_only_on_request(tmp_path, name, content):
    (file := tmp_path / "notes").write_bytes(content)
    (tmp_path / "link").symlink_to("notes")
    with pytest.raises(AccelError, match=f"{name} exists.*overwrite=True"):
        write(tmp_path / name)
    assert file.read_bytes() == content
    write(tmp_path / name, overwrite=True)
    assert file.read_bytes() == b"ours, later"


def test_an_empty_file_has_nothing_to_lose(tmp_path):
    (tmp_path / "made by mktemp").touch()
    assert write(tmp_path / "made by mktemp").read_bytes() == b"ours, later"


def test_a_link_and_its_files_permissions_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = write("~/new/results.json", b"ours")
    file.chmod(0o640)
    (tmp_path / "link").symlink_to(file)
    assert write(tmp_path / "link").is_symlink()
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"ours, later", 0o640)


@pytest.mark.parametrize("name", ["folder", "loop"])
def test_what_is_no_file_is_never_replaced(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(AccelError, match=f"Cannot write .*{name}"):
        write(tmp_path / name, overwrite=True)
    assert (tmp_path / "folder").is_dir() and os.readlink(tmp_path / "loop") == "loop"


def test_standard_output_is_added_to_even_if_it_is_a_file(tmp_path):
    program = "from accel.tools import files; files.write('/dev/stdout', [b'results'], None, False)"
    (log := tmp_path / "log").write_text("earlier ")
    with log.open("a") as out:
        subprocess.run([sys.executable, "-c", program], stdout=out, check=True)
    assert log.read_text() == "earlier results"
