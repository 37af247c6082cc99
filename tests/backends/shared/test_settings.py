import pytest
import torch
from accel_backends.shared import settings

import accel
from accel import machine
from tests import models
from tests.backends.shared.harness import noise


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(options={"speed": 11}), "Unknown option 'speed'.*dtype, fuse_qkv, vae_fp32"),
        (dict(options={"dtype": "int3"}), "dtype cannot be 'int3'.*'bf16'"),
        (dict(options={"fuse_qkv": "no"}), "fuse_qkv cannot be 'no'.*True, False"),
        (dict(options={"dtype": "bf16"}, precision="fp32"), "rules out the option dtype"),
        (dict(target="llvm"), 'takes no target.*backend="tvm"'),
    ],
)
def test_bad_settings(backend, given, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.compile(torch.nn.Linear(2, 2), backend, **given)


def test_the_default_is_sixteen_bits_only_where_the_processor_has_them():
    is_narrow = settings.compute_dtype("auto", torch.device("cpu")) != torch.float32
    assert machine.has_bf16() or not is_narrow


def test_the_vae_alone_stays_in_fp32(backend):
    pipe = models.stable_diffusion()
    pipe.vae.decoder = torch.nn.Conv2d(4, 8, 3).eval()
    pipe.text_encoder = torch.nn.Conv2d(4, 8, 3).eval()
    options = {"dtype": "bf16", "vae_fp32": True}
    accel.compile(pipe, backend, options=options, strict=True)
    with torch.no_grad():
        pipe.vae.decoder(noise(1, 4, 8, 8)), pipe.text_encoder(noise(1, 4, 8, 8))
    records = accel.report(pipe)
    assert records["vae.decoder"].error < 1e-5 < records["text_encoder"].error
