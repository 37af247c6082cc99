"""Builds that use records give eager's results, whichever candidate the records name."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import tvm
from accel_backends.tvm import TvmBackend, records
from accel_backends.tvm.cpu import loops
from accel_backends.tvm.cpu.compiler import CpuCompiler
from accel_backends.tvm.cpu.hardware import Processor
from accel_backends.tvm.cpu.isa import INSTRUCTION_SETS, PAIRED_ROWS, best_instruction_set
from accel_backends.tvm.cpu.state import CpuState
from accel_backends.tvm.graph.frontend import import_graph
from accel_backends.tvm.graph.pipeline import optimise, run_passes
from accel_backends.tvm.host import host_features
from accel_backends.tvm.records import Task, canonical
from accel_backends.tvm.tuning.generated_search import WARM_UP, GeneratedSearch
from accel_backends.tvm.tuning.history import History
from accel_backends.tvm.tuning.template_search import TemplateSearch
from torch import nn
from torch.nn import functional

from accel.protocol import Settings
from tests.backends.tuning.test_records import VERDICT
from tests.backends.tvm.harness import Harness, Lambda, capture

pytestmark = pytest.mark.usefixtures("templates")
HOST = best_instruction_set(host_features())


def gated(layer, x):
    value, gate = layer(x).chunk(2, dim=-1)
    return value * functional.gelu(gate)


def attend(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v)


def upsample(layer, x):
    return layer(functional.interpolate(x, scale_factor=2.0))


def between_activations(layer, x):
    return layer(functional.silu(x)).relu()


CASES = {
    "dense": lambda: (nn.Linear(36, 40), torch.randn(1, 50, 36)),
    "gated": lambda: (Lambda(gated, nn.Linear(20, 300)), torch.randn(2, 31, 20)),
    "conv": lambda: (nn.Conv2d(20, 150, 3, padding=1), torch.randn(2, 20, 13, 11)),
    "clip": lambda: (nn.Conv3d(20, 40, 3, padding=1), torch.randn(1, 20, 3, 7, 6)),
    "up": lambda: (Lambda(upsample, nn.Conv2d(5, 32, 3, padding=1)), torch.randn(1, 5, 7, 6)),
    "strided": lambda: (
        Lambda(between_activations, nn.Conv2d(3, 6, (3, 2), (2, 1), (2, 1), (1, 2))),
        torch.randn(2, 3, 9, 8),
    ),
    "attention": lambda: (Lambda(attend), *torch.randn(3, 1, 2, 301, 18)),
}


def site_of(module, *inputs, isa=HOST):
    state = CpuState("auto", isa=isa)
    run_passes(CpuCompiler.passes, optimise(import_graph(capture(module, inputs)[0]), state), state)
    (site,) = state.sites
    return site


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return Harness(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def check_with(harness, tmp_path):
    def check(case, task, choice):
        log = records.Log(tmp_path, Processor.of(None).records_name)
        log.append(records.VERDICTS, records.Record(task, choice, 1.0, 2.0, use=True))
        compiler = TvmBackend().compiler(Settings(None, torch.device("cpu"), "auto", {}, tmp_path))
        return harness.check(*case, precision="auto", compiler=compiler)

    return check


def generated_search(history):
    return GeneratedSearch(Processor.of(None).target, [history])


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        ("gated", {"kernel": "gemm", "block": 12, "strip": 128}),
        ("conv", {"kernel": "gemm", "block": 30, "strip": 64}),
        ("conv", {"kernel": "winograd", "scheme": "f2", "block": 6, "strip": 128}),
        ("clip", {"kernel": "gemm", "block": 30, "strip": 64}),
        ("attention", {"kernel": "attention", "key_block": 24, "query_block": 128}),
        ("attention", {"kernel": "attention", "key_block": 384, "query_block": 256}),
    ],
)
def test_a_templates_record_is_applied(check_with, name, choice):
    case = CASES[name]()
    site = site_of(*case)
    built = check_with(case, site.task, choice)
    kernel = [step for step in built.program.plan.steps if step.op == "kernel"][-1]
    assert kernel.attrs["symbol"].lower().startswith(choice["kernel"])
    assert choice.get("strip", choice.get("query_block")) in kernel.attrs["numbers"]
    assert [packing["scheme"] for packing in built.packings] in ([], [choice.get("scheme")])


@pytest.mark.parametrize("name", ["dense", "up", "strided"])
def test_a_schedule_from_the_generated_space_is_applied(check_with, name):
    case = CASES[name]()
    site = site_of(*case)
    history = History(Counter([site]))
    (choice,) = generated_search(history).propose(history, 1)
    assert "Generated" in check_with(case, site.task, choice).steps


def test_a_first_releases_record_still_names_its_task(check_with):
    built = check_with(CASES["dense"](), Task.of("dense", VERDICT["shape"]), VERDICT["choice"])
    (kernel,) = (step for step in built.program.plan.steps if step.op == "kernel")
    block = 20 if "paired_rows 4" in kernel.attrs["schedule"] else 18  # Whole tiles.
    assert f"block {block}, strip 64" in kernel.attrs["schedule"]


@pytest.mark.parametrize(
    "choice",
    [
        {"kernel": "gemm", "block": 12, "strip": 7},
        {"kernel": "gemm", "block": -6, "strip": 64},
        {"kernel": "gemm", "block": 12, "strip": 64, "scheme": "f4"},
        {"kernel": "winograd", "scheme": "f4", "block": 12, "strip": 64},
        {"kernel": "from a later release"},
        {"kernel": "generated", "tvm": "0.1", "trace": [[], []]},
        {"kernel": "generated", "tvm": tvm.__version__, "trace": [[["Gone"]], []]},
    ],
)
def test_a_record_that_does_not_fit_is_reported_and_the_default_built(check_with, choice):
    case = CASES["dense"]()
    with pytest.warns(UserWarning, match="tuning records do not fit"):
        assert check_with(case, site_of(*case).task, choice).steps == ["Gemm"]


@pytest.mark.parametrize("isa", [INSTRUCTION_SETS[0], INSTRUCTION_SETS[-1]], ids=lambda i: i.name)
@pytest.mark.parametrize("name", CASES)
def test_each_candidate_is_distinct_and_fits(name, isa):
    site = site_of(*CASES[name](), isa=isa)
    space = site.space()
    assert space and all(map(site.accepts, space))
    assert len(set(map(canonical, space))) == len(space)


def test_the_model_steers_the_template_search():
    site = site_of(*CASES["conv"]())
    history = History(Counter([site]))
    search = TemplateSearch([history])
    assert {choice.get("scheme") for choice in search.propose(history, 3)} == {None, "f2", "f4"}
    for choice in site.space()[::2]:
        record = records.Record(site.task, choice, 1.0 if "scheme" not in choice else 3.0, 2.0)
        history.trials[record.name] = record
    picks = search.propose(history, 3)
    assert [choice["kernel"] for choice in picks] == ["gemm"] * 3
    assert not history.trials.keys() & set(map(canonical, picks))


def test_the_generated_search_resumes_from_records_with_a_trained_model():
    site = site_of(*CASES["dense"]())
    history = History(Counter([site]))
    for number, choice in enumerate(generated_search(history).propose(history, WARM_UP + 1)):
        outcome = {"seconds": float(number), "default_seconds": 1.0} if number else {"error": "bad"}
        record = records.Record(site.task, choice, **outcome)
        history.trials[record.name] = record
    resumed = generated_search(history)
    picks = set(map(canonical, resumed.propose(history, 2)))
    assert len(picks) == 2 and not picks & history.trials.keys()
    assert resumed._model.booster is not None


def test_the_paired_loops_slice_is_searched(check_with, monkeypatch):
    paired = replace(HOST, paired_rows=PAIRED_ROWS[0])
    monkeypatch.setattr(loops, "choose", lambda *_: paired)
    case = nn.Linear(700, 40), torch.randn(1, 50, 700)
    site = site_of(*case, isa=paired)
    choices = {choice["slice"]: choice for choice in site.space() if "slice" in choice}
    assert len(choices) == 3 and not site.accepts({**choices[48], "slice": 50})
    (step,) = check_with(case, site.task, choices[144]).program.plan.steps
    assert "slice 144" in step.attrs["schedule"]
