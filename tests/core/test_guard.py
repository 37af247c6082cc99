"""Places where Python state hides. A change in any of them must reach the result."""

import copy
import importlib
import os
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import accel
from accel.guard import versions
from tests import models
from tests.contract.pairs import VISIBLE, denoise, distance
from tests.models import Applying

GAIN = 1.0
generator = torch.Generator()  # accel cannot watch this, and must not need to.


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def results(model, change):
    accel.compile(model, "eager", strict=True)
    before = model(torch.ones(1)).item()
    change()
    return before, model(torch.ones(1)).item()


@pytest.mark.parametrize("name", ["Gain.gain", "STRENGTH"])
def test_settings_of_an_installed_package(tmp_path, monkeypatch, name):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "installed_app.py").write_text(
        "import torch\nSTRENGTH = 1\nclass Gain(torch.nn.Module):\n gain = 1\n"
        " def forward(self, x): return x * self.gain * STRENGTH"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.delitem(sys.modules, "installed_app", raising=False)
    model = importlib.import_module("installed_app").Gain()
    assert results(model, lambda: monkeypatch.setattr(f"installed_app.{name}", 3)) == (1, 3)


def test_a_patched_operator(monkeypatch):
    model = nn.Tanh()
    assert results(model, lambda: monkeypatch.setattr(torch, "tanh", lambda x: x * 3))[1] == 3


def test_a_patched_helper_in_another_of_the_librarys_files(monkeypatch):
    unet = accel.compile(models.unet(), "eager", strict=True)
    unet.enable_freeu(1.1, 1.1, 1.1, 1.1)
    before = denoise(unet)
    monkeypatch.setattr("diffusers.utils.torch_utils.fourier_filter", lambda x, **_: -x)
    after = denoise(unet)
    assert distance(after, before) > VISIBLE
    assert distance(after, denoise(accel.restore(unet))) < 1e-6


class Helper:
    def __init__(self):
        self.weight = GAIN


def test_a_global_that_a_constructor_reads(monkeypatch):
    model = Applying(lambda x: x * Helper().weight)
    assert results(model, lambda: monkeypatch.setitem(globals(), "GAIN", 3.0)) == (1, 3)


def test_a_python_module_of_settings():
    settings = types.ModuleType("settings")
    settings.gain = 1
    model = Applying(lambda x: x * settings.gain)
    assert results(model, lambda: setattr(settings, "gain", 3)) == (1, 3)


def test_an_environment_variable(monkeypatch):
    model = Applying(lambda x: x * int(os.environ.get("TEST_GAIN", "1")))
    assert results(model, lambda: monkeypatch.setenv("TEST_GAIN", "3")) == (1, 3)


class WithExtras(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = 1.0

    def forward(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return x * self.generator * GAIN

    def sample(self):
        return torch.rand(1, generator=generator)


def test_only_what_a_call_can_reach_matters(monkeypatch):
    assert results(WithExtras(), lambda: monkeypatch.setitem(globals(), "GAIN", 3.0)) == (1, 3)


def test_a_shallow_copy_has_its_own_attributes():
    model = accel.compile(WithExtras(), "eager", strict=True)
    duplicate = copy.copy(model)
    duplicate.generator = 3.0
    assert (model(torch.ones(1)), duplicate(torch.ones(1))) == (1, 3)


def test_compiling_again_after_the_interceptor_was_deleted():
    model = accel.compile(WithExtras(), "eager")
    earlier = model.forward
    del model.forward
    assert accel.compile(model, "eager")(torch.ones(1)) == earlier(torch.ones(1))
    assert accel.report(model)["model"].compiled_calls == 1


def test_state_that_cannot_be_watched_runs_eagerly():
    numbers = iter([1, 2])
    model = accel.compile(Applying(lambda x: x * next(numbers)), "eager")
    with pytest.warns(accel.FallbackWarning, match="list_iterator"):
        assert [model(torch.ones(1)).item() for _ in range(2)] == [1, 2]


def test_arrays_closures_and_unregistered_modules_are_watched():
    array, layers, offset = np.ones(3, np.float32), [nn.Linear(3, 3)], 1

    def function(x):
        return layers[0](x) * torch.tensor(array) + offset

    model, x = accel.compile(Applying(function), "eager", strict=True), torch.ones(3)
    for step in range(4):
        array *= 2 if step == 1 else 1
        layers[0].weight.data += step == 2
        offset += step == 3
        torch.testing.assert_close(model(x), function(x))


def test_a_class_that_is_defined_again_does_not_reuse_the_old_build():
    for operator in "+*":
        cell = {"nn": nn, "__name__": "notebook"}
        exec(f"class Net(nn.Module):\n def forward(self, x): return x {operator} 3", cell)
        model = accel.compile(cell["Net"](), "eager", strict=True)
        assert model(torch.full([1], 2.0)) == eval(f"2 {operator} 3")


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
@torch.no_grad()
def test_the_same_bytes_read_with_another_sign_are_another_weight(view):
    weight = torch.tensor([1 + 2j, 3j])
    reading = versions.Reading([weight])
    before = reading.of(weight)
    assert reading.holds()
    weight.data = view(weight)
    assert not reading.holds()
    assert (again := versions.Reading([weight])).of(weight) != before and again.holds()
