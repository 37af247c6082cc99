from accel_backends.tvm.cpu.runtime.room import Room

from accel.support import memory
from accel.support.memory import GIB


def room(monkeypatch, free, in_files=0, resident=0):
    monkeypatch.setattr(memory, "free_bytes", lambda: free * GIB)
    monkeypatch.setattr(memory, "resident_file_bytes", lambda: resident * GIB)
    (measured := Room()).measure(0, in_files * GIB)
    return measured


def test_copies_leave_room_for_other_components(monkeypatch):
    plenty = room(monkeypatch, 10)
    assert plenty.take(6 * GIB) and not plenty.take(2 * GIB) and plenty.take(GIB)


def test_with_few_pages_only_copies_that_replace_as_many_are_kept(monkeypatch):
    short = room(monkeypatch, 3, in_files=2)
    assert not short.take(GIB // 2, GIB // 8)
    assert short.take(GIB // 2, GIB // 2)


def test_copies_that_are_mapped_already_count(monkeypatch):
    assert not room(monkeypatch, 10, resident=8).take(2 * GIB)
