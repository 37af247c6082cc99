import errno

import pytest

from accel import AccelError, files


def test_a_write_that_fails_leaves_the_earlier_file_and_nothing_else(tmp_path):
    def until_the_disk_is_full():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    file = files.write(tmp_path / "results.json", [b"earlier"])
    with pytest.raises(AccelError, match="No space left"):
        files.write(file, until_the_disk_is_full())
    assert file.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [file]


def test_a_link_and_its_files_permissions_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = files.write("~/new/results.json", [b"earlier"])
    file.chmod(0o600)
    (tmp_path / "link").symlink_to(file)
    files.write(tmp_path / "link", [b"later"])
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"later", 0o600)
