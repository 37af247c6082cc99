"""Small programs, each of which a careless tracer would get wrong."""

import collections
import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import accel
from accel.capture.recorder import Recorder
from accel.dispatch.lookup import MOST_VARIANTS
from tests.core.programs import outcome, same_as_eager
from tests.models import Applying

Pair = collections.namedtuple("Pair", "first second")
LOG = []
DRAW = random.Random(0).random


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    notes: dict


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def loads(model):
    record = accel.report(model)["model"]
    return record.builds + record.cache_hits


@pytest.mark.parametrize(
    ("function", "builds"),
    [
        (lambda x, s: x * s + s - x / (s + 9), 1),
        (lambda x, s: (1 - s) * x - (-s) / (x + 9), 1),
        (lambda x, s: x.half() * s, 1),
        (lambda x, s: x.long() * s, 1),
        (lambda x, s: x.sum() * s, 1),
        (lambda x, s: x + torch.tensor([s], dtype=torch.long), 1),
        (lambda x, s: x * s if isinstance(s, float) and not torch.is_tensor(s) else -x, 1),
        (lambda x, s: x * s if s > 1 else x - s, 2),
        (lambda x, s: x * s if s else x + 1, 2),
        (lambda x, s: x * math.exp(s), 5),
        (lambda x, s: x * 2**s + s**2 + x.abs().add(1) ** s, 1),
        (lambda x, s: x + torch.full((7,), s) + torch.as_tensor(s), 1),
        (lambda x, s: x * np.float32(s).item(), 5),
        (lambda x, s: x.clamp(max=s), 5),
        (lambda x, s: x * round(s), 4),
        (lambda x, s: x * (2 if s * 2 > 1 else 3), 2),
        (lambda x, s: (x + 1, s), 1),
    ],
)
def test_a_python_float_that_changes(function, builds):
    model, x = accel.compile(Applying(function), "eager", strict=True), torch.linspace(-3, 3, 7)
    for scale in (0.5, 0.0, 1.0, 2.25, -1.5, 0.5, 2.25):
        torch.testing.assert_close(model(x, scale), function(x, scale))
    assert loads(model) == builds


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[:n],
        lambda x, n: x.view(n, -1),
        lambda x, n: sum(x**power for power in range(n)),
        lambda x, n: x.long() * n / n + n // 2,
        lambda x, n: functional.interpolate(x[None, None], size=n),
        lambda x, n: x * [5, 6, 7, 8][n] * {1: 2, 2: 3, 3: 4}[n],
    ],
)
def test_a_python_int_that_changes(function):
    model, x = accel.compile(Applying(function), "eager", strict=True), torch.arange(6.0)
    for number in (2, 3, 1, 2):
        torch.testing.assert_close(model(x, number), function(x, number))


@pytest.mark.parametrize("backend", ["eager", "tvm"])
def test_results_keep_their_types(backend):
    def function(given, flag=None):
        x = given["x"][0]
        doubled = x * 2
        return Result(x, {1: Pair(doubled, [doubled, None]), "shape": x.shape, "flag": flag})

    x = torch.ones(3)
    result = accel.compile(Applying(function), backend, strict=True)({"x": [x]}, flag="on")
    assert type(result) is Result and type(result.notes[1]) is Pair
    assert repr(result) == repr(function({"x": [x]}, "on"))
    assert result.value is x and result.notes[1].first is result.notes[1].second[0]


def count(x):
    LOG.append(x)
    return x * len(LOG)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (count, "changes Python state"),
        (lambda x: x.add_(1), "in place"),
        (lambda x: x + torch.rand(3), "random numbers"),
        (lambda x: x + random.random(), "random numbers"),
        (lambda x: x + DRAW() * 0, "random.Random"),
        (lambda x: x + np.random.rand(), "random numbers"),
        (lambda x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda x: x[x > 0], "depends on a tensor's values"),
        (lambda x: (x, x.numpy().sum()), "cannot be traced|no graph can hold"),
    ],
)
def test_what_no_graph_can_hold_runs_eagerly(function, reason):
    def program(model):
        LOG.clear(), torch.manual_seed(0), random.seed(0), np.random.seed(0)
        x = torch.tensor([1.0, -2.0, 3.0])
        return [model(x), model(x), x, list(LOG)]

    model = accel.compile(Applying(function), "eager")
    with pytest.warns(accel.FallbackWarning, match=reason) as caught:
        result = program(model)
    torch.testing.assert_close(result, program(function))
    assert [type(warning.message) for warning in caught].count(accel.FallbackWarning) == 1


def test_a_module_that_fills_a_cache_once_is_compiled_afterwards():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0)
            return x + self.table

    model = accel.compile(Lazy(), "eager")
    with pytest.warns(accel.FallbackWarning, match="sets the attribute Lazy.table"):
        results = [model(torch.ones(3)).tolist() for _ in range(4)]
    assert results == [[1, 2, 3]] * 4
    assert accel.report(model)["model"].compiled_calls == 2


def test_numpy_scalars_are_numbers():
    model = accel.compile(Applying(lambda x, s: x * s), "eager", strict=True)
    assert [model(torch.ones(1), np.float32(s)).item() for s in (2, 3)] == [2, 3]
    assert loads(model) == 1


def test_a_number_that_needs_a_graph_for_each_value_stops_causing_builds():
    model = accel.compile(Applying(lambda x, s: x * math.exp(s)), "eager")
    with pytest.warns(accel.FallbackWarning, match="pass the number as a tensor"):
        for step in range(20):
            assert model(torch.ones(1), step / 7).item() == pytest.approx(math.exp(step / 7))
    assert loads(model) == MOST_VARIANTS + 1


def test_what_another_thread_changes_during_a_trace_is_kept(monkeypatch, tmp_path):
    settings, finish = {"gain": 1.0}, Recorder.finish

    def finish_meanwhile(*args):
        monkeypatch.undo()
        finish(*args)
        settings["gain"] = 3.0

    model = accel.compile(
        Applying(lambda x: x.cos() * settings["gain"]), "eager", work_dir=tmp_path
    )
    monkeypatch.setattr(Recorder, "finish", finish_meanwhile)
    with pytest.warns(accel.FallbackWarning, match="changed while"):
        assert [model(torch.zeros(1)).item() for _ in range(2)] == [3, 3]
    settings["gain"] = 1.0
    assert model(torch.zeros(1)) == 1
    assert accel.report(model)["model"].compiled_calls == 2


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x, n: x.short() / n, (32767, 32768, 2**40)),
        (lambda x, n: x.to(torch.int8) * n, (2, 127, 300, -129)),
        (lambda x, n: x.byte() - n, (1, -1, 256)),
        (lambda x, n: x * float(n**20 / n**19), (2, 1000)),
        (lambda x, n: x / (n * n * n), (2, 2**30)),
        (lambda x, n: x * 2**n, (3, 0, -2, 62, 63, 70)),
        (lambda x, n: x * n**-1, (2, 4, 0)),
        (lambda x, n: x.long() ** n, (2, 0, -1)),
        (lambda x, n: x / n, (2, 2**63, 2**70)),
        (lambda x, n: x + torch.tensor(n, dtype=torch.int8), (1, 300)),
        (lambda x, n: x * (n * 2 > 5) + (-n), (1, 3, -(2**63))),
        (lambda x, s: x * (1 / s), (2.0, 0.0, 4.0)),
        (lambda x, s: x * s**0.5, (4.0, -4.0)),
        (lambda x, s: x * 10.0**s, (2.0, 400.0)),
        (lambda x, s: x.sum().half() * s, (1.0, 1e-9, 1.0004)),
        (lambda x, s: x * (2 if type(s) is float else 3), (1.0, 1, 2.0)),
        (lambda x, s: x * (s * s), (np.int8(3), np.float32(1e30), np.int32(2**20), 2.0)),
    ],
)
@pytest.mark.parametrize("backend", ["eager", "tvm"])
def test_numbers_keep_pythons_range_and_errors(function, numbers, backend):
    def program(prepare):
        model = prepare(Applying(function))
        return [outcome(model, torch.tensor([1.0, 20, 100]), each) for each in numbers]

    assert same_as_eager(program, backend).compiled_calls > 0
