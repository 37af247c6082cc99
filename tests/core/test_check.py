"""The check, shown on a plug-in backend whose builds are wrong on purpose."""

import dataclasses
import math
import sys

import pytest
import torch
from accel_backends.eager import EagerBackend, EagerCompiler, EagerExecutable

import accel
from accel.check import relative_error
from tests import models
from tests.contract import small

FAULTS = {}  # By precision: what it does to a result.


class FaultyExecutable(EagerExecutable):
    def __call__(self, weights, inputs):
        fault = FAULTS.get(self.precision, lambda result: result)
        return [fault(result) for result in super().__call__(weights, inputs)]


class FaultyCompiler(EagerCompiler):
    def __init__(self, settings):
        super().__init__(dataclasses.replace(settings, precision="fp32"))
        self.key = self.key | {"precision": settings.precision}

    def load(self, context, folder):
        executable = FaultyExecutable(context.graph(), self.key["precision"] == "fp32")
        executable.precision = self.key["precision"]
        return executable


class FaultyBackend(EagerBackend):
    def compiler(self, settings):
        return FaultyCompiler(settings)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Install the plug-in as a third party would, beside one that cannot be imported."""
    metadata = tmp_path / "faulty-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[accel.backends]\nfaulty = faulty:FaultyBackend\nbroken = not_installed:Backend\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "faulty", sys.modules[__name__])
    yield lambda **settings: accel.compile(small.make(), "faulty", work_dir=tmp_path, **settings)
    FAULTS.clear()


def record(model):
    return accel.report(model)["model"]


def test_plug_ins_are_listed_and_a_broken_one_says_why(compiled):
    backends = accel.backends()
    assert backends["faulty"].available and not backends["broken"].available
    assert "not_installed" in backends["broken"].reason


def test_a_build_that_is_off_is_replaced_by_fp32_here_and_in_later_runs(compiled):
    FAULTS["auto"] = lambda result: result * 1.05
    for builds in (2, 0):
        model = compiled(strict=True)
        assert torch.equal(small.run(model), small.run(small.make()))
        assert (record(model).precision, record(model).builds) == ("fp32", builds)
        FAULTS["auto"] = lambda result: pytest.fail("its verdict is known")


def test_int8_gives_way_to_auto_before_fp32(compiled):
    FAULTS["int8"] = torch.neg
    model = compiled(strict=True, precision="int8")
    assert torch.equal(small.run(model), small.run(small.make()))
    assert (record(model).precision, record(model).builds) == ("auto", 2)


def test_a_build_that_is_off_at_every_precision_is_not_used(compiled):
    FAULTS.update(auto=torch.neg, fp32=torch.neg)
    model = compiled()
    with pytest.warns(accel.FallbackWarning, match="differs from eager fp32 by 2.0e"):
        assert torch.equal(small.run(model), small.run(small.make()))
    assert (record(model).compiled_calls, record(model).eager_calls) == (0, 1)


def test_another_checkpoint_is_checked_again(compiled):
    model, plain = compiled(strict=True), small.make()
    small.run(model)
    FAULTS["auto"] = torch.neg
    for each in (model, plain):
        each[0].weight.data *= 2
    assert torch.equal(small.run(model), small.run(plain))


def test_a_result_of_zeros_passes_no_check(compiled):
    model = compiled(strict=True)
    model[0].bias.data.zero_(), model[2].bias.data.zero_()
    FAULTS["auto"] = torch.neg
    with torch.no_grad():
        assert not model(torch.zeros(40, 48)).any()
    assert torch.equal(small.run(model), small.run(accel.restore(model)))


def test_a_later_result_that_is_not_finite_is_redone(compiled):
    model = compiled(strict=True)
    small.run(model)
    FAULTS["auto"] = lambda result: result * math.inf
    assert torch.equal(small.run(model), small.run(small.make()))
    assert record(model).precision == "fp32"
    FAULTS.clear()
    small.run(model)
    assert record(model).precision == "auto"


def test_infinities_that_eager_gives_too_are_checked_once(monkeypatch):
    masked = models.Applying(lambda x: x.masked_fill(x < 0, -math.inf))
    model, x = accel.compile(masked, "eager", strict=True), torch.tensor([-1.0, 2.0])
    model(x), model(x)
    monkeypatch.delattr(accel.check, "reference")
    assert model(x).tolist() == [-math.inf, 2]


@pytest.mark.parametrize("backend", ["eager", "tvm"])
def test_a_nan_input_gives_eagers_result_and_is_not_held_against_the_build(backend):
    model, rows = accel.compile(small.make(), backend), torch.ones(40, 48)
    rows[3, 5] = math.nan
    with torch.no_grad():
        torch.testing.assert_close(
            model(rows), small.make()(rows), equal_nan=True, atol=1e-3, rtol=0
        )
    small.run(model)
    assert record(model).precision == "auto" and record(model).compiled_calls > 0


def test_relative_error():
    expected = torch.tensor([3.0, 4.0, -math.inf])
    assert relative_error([expected + torch.tensor([0, 0.5, 0])], [expected]) == 0.1
    assert relative_error([expected.abs()], [expected]) == math.inf
    assert relative_error([expected * math.nan], [expected]) == math.inf
    assert relative_error([torch.tensor([1000])], [torch.tensor([1001])]) == math.inf


def test_the_error_of_a_large_result_is_over_all_of_it():
    expected = torch.ones(2000, 2000)
    result = expected.mT.clone()
    result[0, 0], result[-1, -1] = 31, 41
    assert relative_error([result], [expected]) == pytest.approx(50 / 2000)
