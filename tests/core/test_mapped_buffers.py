import torch

from accel.guard.versions import Reading, version


def test_a_view_of_a_mapped_file_is_not_hashed_on_every_call(tmp_path):
    torch.ones(8).numpy().tofile(tmp_path / "file")
    buffer = torch.from_file(str(tmp_path / "file"), size=8)[...]
    reading = Reading([buffer])
    assert reading.holds()
    buffer.data.neg_()
    assert not reading.holds()


def test_a_write_through_a_base_that_is_still_held_is_seen(tmp_path):
    torch.ones(8).numpy().tofile(tmp_path / "file")
    base = torch.from_file(str(tmp_path / "file"), size=8)
    buffer = base[...]
    before = version(buffer)
    base.neg_()
    assert buffer[0] == -1
    assert version(buffer) != before
