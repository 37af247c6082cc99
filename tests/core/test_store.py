import errno
import os
import stat

import pytest

import accel.store
from accel import AccelError
from accel.store import Store, default_work_dir


def put(store, key, size=1000, used=0):
    with store.open(
        "builds", key, lambda to: (to / "code").write_bytes(bytes(size)), key
    ) as folder:
        pass
    os.utime(folder, (used, used))
    return folder


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCEL_WORK_DIR", str(tmp_path / "chosen"))
    assert default_work_dir() == tmp_path / "chosen"
    monkeypatch.delenv("ACCEL_WORK_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_work_dir() == tmp_path / "accel"


def test_builds_are_private_even_in_an_open_folder(tmp_path):
    tmp_path.chmod(0o777)
    folder = put(Store(tmp_path), "a")
    assert stat.S_IMODE(folder.parents[1].stat().st_mode) == 0o700


def test_a_cache_that_anyone_can_write_to_is_refused(tmp_path):
    put(Store(tmp_path), "a").parents[1].chmod(0o777)
    with pytest.raises(AccelError, match=r"Anyone can write.*chmod"):
        Store(tmp_path).require_usable()


def test_an_entry_under_another_name_is_not_trusted(tmp_path):
    store = Store(tmp_path)
    first, second = put(store, "a"), put(store, "b")
    store.discard("builds", "b")
    first.rename(second)
    assert store.find("builds", "b") is None


def test_prune_removes_the_least_recently_used_and_nothing_that_is_not_a_build(tmp_path):
    store = Store(tmp_path)
    for used, key in enumerate("abc"):
        folder = put(store, key, used=used)
    others = [tmp_path / "tuning" / folder.name / "records.json", folder.parent / "mine" / "notes"]
    for path in others:
        path.parent.mkdir(parents=True)
        path.write_text("kept")
    with store.open("builds", "a", pytest.fail):
        pass
    assert [entry.description for entry in store.prune(2500)] == ["b"]
    with store.open("builds", "c", pytest.fail):
        assert [entry.description for entry in store.prune(0)] == ["a"]
    store.prune(0)
    assert store.entries() == []
    assert [path.read_text() for path in others] == ["kept", "kept"]


def test_a_first_build_leaves_what_others_keep_under_hashes(tmp_path):
    names = f"{'a' * 32}/rows", "b" * 32, f"{'c' * 32}/manifest.json"
    others = [tmp_path / "cache" / "datasets" / name for name in names]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"key": "mine"}')
    put(store := Store(tmp_path), "a")
    assert all(path.exists() for path in others)
    assert [entry.description for entry in store.prune(0)] == ["a"]


def test_finding_an_entry_is_a_use_of_it(tmp_path):
    store = Store(tmp_path)
    for used, key in enumerate("abc"):
        put(store, key, used=used)
    assert store.find("builds", "a")
    assert [entry.description for entry in store.prune(2500)] == ["b"]


def test_prune_always_removes_what_a_killed_build_left(tmp_path):
    store = Store(tmp_path)
    folder = put(store, "a")
    folder.with_suffix(".partial").mkdir()
    assert [entry.path.suffix for entry in store.prune(10**9)] == [".partial"]
    assert store.find("builds", "a") == folder


def test_the_first_value_to_be_remembered_stays_until_it_is_pruned(tmp_path):
    store = Store(tmp_path)
    assert store.recall("checks", "a") is None
    assert store.remember("checks", "a", lambda: 0.0, "") == 0
    assert Store(tmp_path).remember("checks", "a", pytest.fail, "") == 0
    assert store.recall("checks", "a") == 0
    store.prune(0)
    assert store.recall("checks", "a") is None


def test_a_read_only_folder_is_overlaid_and_never_changed(tmp_path):
    Store(tmp_path).remember("checks", "a", lambda: "old", "")
    before, store = sorted(tmp_path.rglob("*")), Store(tmp_path)
    store.is_read_only = True
    assert store.remember("checks", "a", pytest.fail, "") == "old"
    assert store.remember("checks", "a", lambda: "new", "", "old".__eq__) == "new"
    assert store.recall("checks", "a") == "new"
    assert tmp_path not in put(store, "b").parents and store.find("builds", "b")
    assert sorted(tmp_path.rglob("*")) == before


def test_only_a_full_disk_is_told_to_prune(tmp_path):
    advice = Store(tmp_path).cannot_write
    assert "prune" in advice(OSError(errno.ENOSPC, "No space left on device"))
    assert "prune" not in advice(OSError(errno.EACCES, "Permission denied"))


def test_the_first_build_of_a_process_prunes_the_cache(tmp_path, monkeypatch):
    store = Store(tmp_path)
    for used, key in enumerate("abc"):
        put(store, key, used=used)
    monkeypatch.setattr(accel.store, "_pruned", set())
    monkeypatch.setenv("ACCEL_CACHE_GIB", f"{2500 / 2**30:.9f}")
    put(store, "d", used=9)
    assert [entry.description for entry in store.entries()] == ["b", "c", "d"]
    monkeypatch.setenv("ACCEL_CACHE_GIB", "2G")
    with pytest.raises(AccelError, match="ACCEL_CACHE_GIB must be a number"):
        store.require_usable()
