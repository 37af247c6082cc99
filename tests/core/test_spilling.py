"""A check whose tensors would not fit in memory."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import accel
from accel.dispatch import spilling
from accel.support import files, memory
from tests import models


@pytest.fixture
def spilled(monkeypatch):
    """The sizes of the tensors that went to disk."""
    sizes, real = [], spilling.Spilling._spill
    monkeypatch.setattr(spilling, "LEAST_BYTES", 1)
    monkeypatch.setattr(files, "IN_MEMORY", ())
    monkeypatch.setattr(
        spilling.Spilling, "_spill", lambda self, x: (sizes.append(x.nbytes), real(self, x))
    )
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_build_that_fits_is_checked_where_eager_would_not(monkeypatch, spilled, tmp_path, dtype):
    def many_terms(x):
        return sum([x * factor for factor in range(1, 17)])

    model = accel.compile(models.Applying(many_terms), "eager", strict=True, work_dir=tmp_path)
    x = torch.randn(200, 512).to(dtype)
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda: 32 * x.numel())
    monkeypatch.setattr("accel.dispatch.admission._working_bytes", lambda *_: x.nbytes)
    monkeypatch.setattr(spilling.Spilling, "_is_short", lambda self: True)
    torch.testing.assert_close(model(x).float(), x.float() * 136, atol=0, rtol=0.02)
    assert len(spilled) >= 16 and accel.report(model)["model"].error is not None


@torch.no_grad()
def test_spilled_tensors_keep_their_values_strides_and_aliases(spilled, tmp_path):
    def program(x):
        picture = layer(x.contiguous(memory_format=torch.channels_last))
        view, same = picture[:, 1], picture.detach()
        picture.mul_(2)
        x.float().add_(1)
        return picture, view, same, *picture.max(1), torch.cat([picture, picture]).mT + 1, x

    layer, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 9, 9)
    expected, address = program(x.clone()), x.data_ptr()
    with spilling.Spilling(tmp_path, reserve=2**62):
        results = program(x)
    assert len(spilled) >= 5 and x.data_ptr() == address and not list(tmp_path.iterdir())
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result, wanted) and result.stride() == wanted.stride()


def test_nothing_is_spilled_while_there_is_room(spilled, tmp_path):
    with spilling.Spilling(tmp_path, reserve=1):
        torch.ones(100) + 1
    assert not spilled


def test_a_folder_in_memory_is_no_place_for_it(monkeypatch, tmp_path):
    def mount(kind):
        mounts = [("/", "ext4"), (str(tmp_path.resolve()), kind)]
        found = [SimpleNamespace(mountpoint=path, fstype=each) for path, each in mounts]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: found)

    mount("xfs")
    assert files.free_disk_bytes(tmp_path) > 0
    mount("tmpfs")
    assert files.free_disk_bytes(tmp_path) == 0
