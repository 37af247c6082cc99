"""What `compile` does on systems and devices that the backends do not serve."""

import platform
from types import SimpleNamespace

import psutil
import pytest
import torch
from accel_backends import tvm

import accel
from accel import api
from accel.support import memory
from accel.tools import files
from tests.contract import small


@pytest.fixture
def pretend(monkeypatch):
    def be(system, processor):
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(platform, "machine", lambda: processor)
        monkeypatch.setattr(tvm.nvrtc, "version", lambda: None)

    return be


@pytest.mark.parametrize(
    ("system", "processor", "name"),
    [("Darwin", "arm64", "macOS on arm64"), ("Linux", "aarch64", "Linux on aarch64")],
)
def test_auto_takes_the_next_best(pretend, tmp_path, system, processor, name):
    pretend(system, processor)
    assert f"this is {name}" in accel.backends()["tvm"].reason
    model = accel.compile(small.make(), work_dir=tmp_path)
    assert accel.report(model)["model"].backend == "inductor"
    with pytest.raises(accel.AccelError, match=f"not available.*{name}"):
        accel.compile(small.make(), backend="tvm", work_dir=tmp_path)


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_with_no_backend_a_model_runs_eagerly(pretend, monkeypatch, tmp_path, device):
    pretend("Windows", "AMD64")
    monkeypatch.setattr(api, "device_of", lambda module: torch.device(device))
    if accel.backends()["ipex"].available and device == "cpu":
        pytest.skip("IPEX serves")
    model = accel.compile(small.make(), precision="int8", work_dir=tmp_path)
    reason = f"o installed backend speeds up a model on {device}"
    with pytest.warns(accel.FallbackWarning, match=reason) as warned:
        for _ in range(2):
            assert torch.equal(small.run(model), small.run(small.make()))
    assert (len(warned), accel.report(model)["model"].eager_calls) == (1, 2)
    with pytest.raises(accel.AccelError, match=reason):
        accel.compile(small.make(), strict=True, work_dir=tmp_path)


def test_swap_on_macos_grows_into_the_disk(pretend, monkeypatch):
    pretend("Darwin", "arm64")
    monkeypatch.setattr(memory, "_groups", list)
    monkeypatch.setattr(psutil, "disk_usage", lambda _: SimpleNamespace(free=2**50))
    assert memory.free_bytes() > 2**50 > memory.free_bytes(with_swap=False)


def test_tools_on_windows(pretend, monkeypatch, tmp_path):
    pretend("Windows", "AMD64")
    monkeypatch.delattr("os.chown")
    for text in (b"first", b"second"):
        assert files.write(tmp_path / "out", [text], files.none_is_ours, True).read_bytes() == text
    with pytest.raises(accel.AccelError, match="use WSL"):
        accel.benchmark(small.make(), work_dir=tmp_path)
