"""The check, shown on a plug-in backend whose builds are wrong on purpose."""

import dataclasses
import math
import sys

import pytest
import torch
from accel_backends.eager import EagerBackend, EagerCompiler, EagerExecutable

import accel
from accel.dispatch.check import relative_error
from accel.dispatch.input_statistics import reaches, statistics_of
from tests import models
from tests.contract import small
from tests.contract.pairs import draw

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


@pytest.fixture
def checks(monkeypatch):
    """Grows by one with each eager run that a check makes."""
    made, reference = [], accel.dispatch.check.reference
    monkeypatch.setattr(
        accel.dispatch.check, "reference", lambda context: made.append(1) or reference(context)
    )
    return made


def noise(seed=0, rows=40):
    return torch.randn(rows, 48, generator=torch.Generator().manual_seed(seed))


def with_value(x, place, value):
    x[place] = value
    return x


UNLIKE = {
    "noise after zeros": (torch.zeros(40, 48), noise()),
    "noise after a constant": (torch.ones(40, 48), noise()),
    "a constant after zeros": (torch.zeros(40, 48), torch.ones(40, 48)),
    "an outlier": (noise(), with_value(noise(), (7, 7), 1e3) / 200),
    "an offset": (noise(), 3 + noise() / 100),
    "an offset for each channel": (noise(), noise(1)[0] + noise() / 100),
    "a smooth picture": (noise(), torch.linspace(0, 9, 40 * 48).sin().view(40, 48)),
    "a large scale": (noise(), noise() * 100),
    "a small scale": (noise(), noise() * 1e-30),
}


@pytest.mark.parametrize("name", UNLIKE)
@torch.no_grad()
def test_a_check_vouches_for_no_input_unlike_its_own(compiled, checks, name):
    """Nor does the failure on that input condemn the first, here or in a later run."""
    easy, hard = UNLIKE[name]
    compiled(strict=True)(easy)
    for new_checks in (1, 0):
        model, before = compiled(strict=True), len(checks)
        FAULTS["auto"] = lambda result: result * 1.05
        assert torch.equal(model(hard), small.make()(hard))
        assert record(model).precision == "fp32"
        FAULTS.clear()
        model(easy)
        assert (record(model).precision, record(model).error) == ("auto", 0)
        assert len(checks) == before + new_checks


@torch.no_grad()
def test_a_hard_first_input_does_not_condemn_an_easy_one(compiled):
    model, FAULTS["auto"] = compiled(strict=True), torch.neg
    model(3 + noise() / 100)
    FAULTS.clear()
    model(noise())
    assert record(model).precision == "auto"


@torch.no_grad()
def test_like_and_easier_inputs_are_not_checked_again(compiled, checks):
    model = compiled(strict=True)
    model(noise().cumsum(0).cumsum(1) / 20)
    for seed in range(50):
        model(noise(seed, rows=(40, 1, 7)[seed % 3]) * (1 + seed / 10))
    assert len(checks) == 1


def test_pictures_after_an_example_are_not_checked_again(checks, tmp_path):
    pipe = models.stable_diffusion()
    accel.compile(pipe, "eager", work_dir=tmp_path, example={"guidance_scale": 3.0})
    before = len(checks)
    for prompt in ("a cat", "a photograph of a tall mountain"):
        draw(pipe, prompt=prompt, num_inference_steps=20)
    assert len(checks) == before == len(accel.report(pipe)) - 1  # Nothing is encoded.


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.tensor(999.0 - 111 * n),
        lambda n: torch.full((32,), 999.0 - 111 * n),
        lambda n: torch.where(torch.arange(77) > 7 * n, -1e4, 0.0).expand(2, 1, 77, 77),
        lambda n: torch.where(torch.arange(77) > 7 * n, -math.inf, 0.0),
        lambda n: torch.arange(48).clamp_max(9 - n) + 1000 * n,
    ],
    ids=["timestep", "timesteps", "mask", "infinite mask", "tokens"],
)
def test_what_changes_with_each_call_is_not_checked_again(make):
    first = statistics_of([make(0)])
    assert all(reaches(first, statistics_of([make(n)]), 0.1) for n in range(10))


def test_equal_tokens_vouch_for_no_others():
    assert not reaches(*(statistics_of([torch.arange(9) * step]) for step in (0, 1)), 2)


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.bfloat16, torch.float8_e5m2, torch.uint8, torch.bool, torch.complex64],
)
def test_any_input_has_an_outline(dtype):
    x = (noise().abs() * 9).to(dtype)
    tensors = [x, x.T, x[::3, 5], x[:0], x[0, 0], x[:1, :2].expand(9, -1), x.view(2, 1, 20, 48)]
    assert all(math.isfinite(number) for traits in statistics_of(tensors) for number in traits)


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
    monkeypatch.delattr(accel.dispatch.check, "reference")
    assert model(x).tolist() == [-math.inf, 2]


def test_one_infinite_result_excuses_no_overflow_on_other_inputs(compiled, tmp_path):
    model = accel.compile(models.Applying(torch.exp), "faulty", work_dir=tmp_path)
    model(noise()), model(noise() * 1000)
    FAULTS["auto"] = lambda result: result * math.inf
    assert torch.equal(model(noise()), noise().exp())


def test_complex_zeros_vouch_for_no_other_complex_input():
    x = torch.complex(noise(), noise(1)).conj()
    assert not reaches(statistics_of([x * 0]), statistics_of([x]), 2)


@pytest.mark.filterwarnings("error")
def test_the_largest_numbers_have_finite_statistics():
    mask = torch.full((8, 8), torch.finfo(torch.float64).min, dtype=torch.float64).triu(1)
    assert statistics_of([mask]) == [(1024, 0, 0, 0, 64)]


def test_statistics_do_not_depend_on_strides():
    x = noise().view(2, 4, 5, 48)
    assert statistics_of([x]) == statistics_of([x.to(memory_format=torch.channels_last)])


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
