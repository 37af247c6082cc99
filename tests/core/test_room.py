"""A call that cannot fit in memory is refused, where the system would end the process."""

import pytest
import torch

import accel
from accel import room
from accel.errors import FallbackWarning
from tests import models


@torch.no_grad()
def test_a_huge_picture_is_refused_before_its_build():
    vae = accel.compile(models.vae(), "eager")
    latents = torch.zeros(1, 4, 1, 1).expand(-1, -1, 100_000, 100_000)
    with pytest.raises(accel.AccelError, match=r"needs about .* GiB .*enable_tiling"):
        vae.decoder(latents)
    assert accel.report(vae)["decoder"].builds == 0


@torch.no_grad()
def test_what_only_eager_has_room_for_runs_eagerly(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Flatten(0), torch.nn.Sigmoid())
    x = torch.randn(100, 100, dtype=torch.bfloat16)
    expected = model(x)
    monkeypatch.setattr(room, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(room, "free_bytes", lambda: 2 * x.nbytes)
    with pytest.warns(FallbackWarning, match="too little free memory"):
        assert torch.equal(accel.compile(model, "eager")(x), expected)
    monkeypatch.setattr(room, "free_bytes", lambda: 2 * x.nbytes - 1)
    with pytest.raises(accel.AccelError, match="Use a smaller size or batch"):
        model(x)
