"""A small fp16 UNet, built with no GPU and then run on a simulated one without compiling."""

import json
import shutil
import struct

import pytest
import torch
from accel_backends.tvm.cuda import codegen
from accel_backends.tvm.cuda.compiler import RESOURCES
from accel_backends.tvm.cuda.runtime.image import SUFFIX, ptx_of

import accel
from tests import models
from tests.backends.cuda.harness import RTX_3070
from tests.backends.tvm.harness import TOLERANCE, error
from tests.contract.pairs import unet_inputs

ELF_MACHINE_CUDA = 190


def unet():
    return models.unet().half()


def arguments(dtype=torch.half, timestep=981):
    sample, _, text = unet_inputs(size=(8, 6), tokens=9)
    rounded = dict(sample=sample.half().to(dtype), encoder_hidden_states=text.half().to(dtype))
    return rounded | dict(timestep=torch.tensor(timestep))


@torch.no_grad()
def test_build_here_and_run_there(plug_in, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # No nvcc, and no C compiler.
    here, there = tmp_path / "here", tmp_path / "there"
    model = accel.compile(unet(), "tvm", RTX_3070, example=arguments(), work_dir=here, strict=True)
    [folder] = accel.report(model)["model"].artifacts
    for symbol, used in json.loads((folder / RESOURCES).read_bytes()).items():
        image = (folder / f"{symbol}{SUFFIX}").read_bytes()
        assert struct.unpack_from("<H", image, 18)[0] == ELF_MACHINE_CUDA
        assert b".target sm_86" in ptx_of(image)
        assert (b"mma.sync" in ptx_of(image)) == symbol.startswith(("Gemm", "Attention"))
        assert 0 < used["registers"] * used["threads"] <= 2**16 and not used["spilled_bytes"]
    with pytest.raises(accel.AccelError, match=r"needs an NVIDIA GPU of compute capability 8\.6"):
        model(**arguments())
    reference = accel.restore(model).float()

    shutil.move(here, there)
    gpu = plug_in(89)
    monkeypatch.delattr(codegen, "compile_kernel")
    model = accel.compile(unet(), "tvm", RTX_3070, work_dir=there, strict=True)
    for timestep in (981, 20):
        result = model(**arguments(timestep=timestep)).sample
        expected = reference(**arguments(torch.float, timestep)).sample
        assert result.dtype == torch.half and error(result, expected) < TOLERANCE["auto"]
    record = accel.report(model)["model"]
    assert (record.builds, record.precision, record.library_share) == (0, "auto", 0)
    assert gpu.calls["cuGraphLaunch"] > 0
    accel.restore(model)
    assert not gpu.allocations
