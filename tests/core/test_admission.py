"""A call that cannot fit in memory is refused, where the system would end the process."""

import pytest
import torch
from torch import nn

import accel
from accel.errors import FallbackWarning
from accel.support import memory
from tests import models


@torch.no_grad()
def test_a_huge_picture_is_refused_before_its_build():
    vae = accel.compile(models.vae(), "eager")
    latents = torch.zeros(1, 4, 1, 1).expand(-1, -1, 100_000, 100_000)
    with pytest.raises(accel.AccelError, match=r"needs about .* GiB .*enable_tiling"):
        vae.decoder(latents)
    assert accel.report(vae)["decoder"].builds == 0


@pytest.fixture
def leave_free(monkeypatch):
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr("accel.dispatch.admission.free_disk_bytes", lambda folder: 0)
    return lambda count: monkeypatch.setattr(memory, "free_bytes", lambda: count)


@torch.no_grad()
def test_what_only_eager_has_room_for_runs_eagerly(leave_free):
    model = nn.Sequential(nn.Tanh(), nn.Unflatten(0, (10, 10)), nn.Sigmoid())
    x = torch.randn(100, 100, dtype=torch.bfloat16)
    expected = model(x)
    leave_free(3 * x.nbytes)
    with pytest.warns(FallbackWarning, match="too little free memory"):
        assert torch.equal(accel.compile(model, "eager")(x), expected)
    leave_free(2 * x.nbytes - 1)
    with pytest.raises(accel.AccelError, match="Use a smaller size or batch"):
        model(x)


@torch.no_grad()
def test_a_call_with_no_build_does_not_fall_back_where_eager_has_no_room(leave_free):
    model = accel.compile(models.Applying(lambda x: x.exp().view(torch.int32) + 1), "tvm")
    x = torch.ones(100, 100)
    with pytest.warns(FallbackWarning, match="cannot run the operator"):
        model(x)
    leave_free(x.nbytes)
    with pytest.raises(accel.AccelError, match="Use a smaller size or batch"):
        model(x)


@torch.no_grad()
def test_a_convolutions_scratch_counts(leave_free):
    x = torch.randn(1, 8, 64, 64)
    leave_free(3 * x.nbytes // 2)
    with pytest.raises(accel.AccelError, match="Use a smaller size or batch"):
        accel.compile(nn.Conv2d(8, 8, 1), "eager")(x)


@torch.no_grad()
def test_a_checked_build_runs_where_eager_cannot_but_is_not_compared_there(leave_free):
    model = accel.compile(models.Applying(lambda x: x * 2 + x * 3 + x * 4), "tvm", strict=True)
    x = torch.ones(200, 512)
    model(x)
    leave_free(2 * x.nbytes)
    assert torch.equal(model(x), x * 9)
    with pytest.raises(accel.AccelError, match="Use a smaller size or batch"):
        model(x * torch.nan)


@torch.no_grad()
def test_packed_weights_count_until_they_are_made(leave_free, tmp_path):
    model, x = nn.Linear(2048, 2048), torch.randn(1, 2048)
    accel.compile(model, "tvm", strict=True, work_dir=tmp_path)(x)
    leave_free(model.weight.nbytes // 4)
    model(x)
    with pytest.raises(accel.AccelError, match="too little free memory"):
        accel.compile(accel.restore(model), "tvm", strict=True, work_dir=tmp_path)(x)


@torch.no_grad()
def test_mapped_weights_that_do_not_fit_stay_mapped(leave_free, tmp_path):
    model, x = nn.Linear(64, 64), torch.randn(1, 64)
    torch.save(model.weight.data, tmp_path / "weight")
    model.weight.data = torch.load(tmp_path / "weight", mmap=True)
    address, expected = model.weight.data_ptr(), model(x)
    leave_free(model.weight.nbytes - 1)
    with pytest.warns(FallbackWarning, match="to hold its weights"):
        assert torch.equal(accel.compile(model, "eager")(x), expected)
    assert model.weight.data_ptr() == address
