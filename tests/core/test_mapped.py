"""Weights that stay in their files."""

import os
import shutil
import time

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

import accel
from accel.guard import mapped
from tests import models

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/pagemap"), reason="it needs Linux")
make = models.seeded(lambda: nn.Sequential(nn.Linear(48, 64), nn.Tanh(), nn.Linear(64, 48)))
X = torch.linspace(-1, 1, 40 * 48).view(40, 48)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "LEAST_FILE_BYTES", 0)
    monkeypatch.setattr(mapped, "LEAST_AGE_SECONDS", 0)
    torch.save(make().state_dict(), path := tmp_path / "weights")
    return path


def load(file, **settings):
    model = make(seed=1)
    model.load_state_dict(torch.load(file, mmap=True), assign=True)
    backend = "tvm" if accel.backends()["tvm"].available else "eager"
    model.requires_grad_(False)
    return accel.compile(model, backend, precision="fp32", strict=True, **settings)


def agrees(model):
    (first, _, last), result = model, model(X)
    expected = (X @ first.weight.T + first.bias).tanh() @ last.weight.T + last.bias
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
    return result


def stays(tensor):
    return any(tensor.data_ptr() in each.addresses for each in mapped.file_mappings())


def test_a_warm_start_neither_copies_nor_hashes(file, monkeypatch):
    agrees(load(file))
    monkeypatch.setattr(mapped, "_hashes", {})
    monkeypatch.delattr(mapped, "xxhash")
    agrees(model := load(file))
    assert all(map(stays, model.parameters()))


def test_a_copy_of_the_file_needs_no_new_check(file, tmp_path, monkeypatch):
    agrees(load(file))
    monkeypatch.delattr(accel.dispatch.check, "reference")
    agrees(load(shutil.copy(file, tmp_path / "copy")))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight, array: weight.data.neg_(),
        lambda weight, array: array.__imul__(-1),
        lambda weight, array: setattr(weight, "data", -weight.data),
    ],
    ids=["data", "an earlier array", "replaced"],
)
def test_each_write_is_noticed(file, write):
    model, saved = load(file), file.read_bytes()
    array, last = model[2].weight.numpy(), agrees(model)
    for _ in range(2):
        write(model[2].weight, array)
        assert not torch.allclose(last, last := agrees(model), atol=1e-2)
    assert file.read_bytes() == saved


def test_a_file_that_changes_in_place_is_noticed(file):
    model = load(file)
    before, data = agrees(model), file.read_bytes()
    old = model[2].weight.numpy().tobytes()
    time.sleep(0.02)
    with file.open("r+b") as opened:
        opened.seek(data.index(old))
        opened.write((-model[2].weight).numpy().tobytes())
    assert not torch.allclose(agrees(model), before, atol=1e-2)


def test_a_file_that_is_replaced_changes_nothing(file, tmp_path):
    model = load(file)
    before = agrees(model)
    safetensors.torch.save_file(make(seed=2).state_dict(), tmp_path / "other")
    os.replace(tmp_path / "other", file)
    assert torch.equal(agrees(model), before)


def test_a_new_file_moves_into_memory(file, monkeypatch):
    monkeypatch.setattr(mapped, "LEAST_AGE_SECONDS", 3600)
    agrees(model := load(file))
    assert not any(map(stays, model.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checking_and_packing_leave_no_page_resident(file, tmp_path, dtype):
    if not accel.backends()["tvm"].available:
        pytest.skip("only tvm packs through a mapping of its own")
    model = nn.Linear(2048, 2048, bias=False, dtype=dtype).requires_grad_(False)
    torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file, mmap=True), assign=True)
    accel.compile(model, "tvm", strict=True)(torch.ones(8, 2048, dtype=dtype))
    resident = sum(x.rss for x in psutil.Process().memory_maps() if x.path == str(file))
    assert accel.report(model)["model"].error is not None and stays(model.weight)
    assert resident < model.weight.nbytes / 2
