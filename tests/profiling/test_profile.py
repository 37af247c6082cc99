"""`accel.profile` on plain and compiled models. Nothing here depends on how long a call takes."""

import copy
import json
import pickle
from collections import Counter, OrderedDict
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel.tools.profiling import peaks
from accel.tools.profiling.rows import BETWEEN
from tests import models
from tests.contract import small
from tests.contract.conftest import AVAILABLE

ROWS = {"input": torch.ones(40, 48)}
LAYER_FLOPS = 2 * 40 * 48 * 64


@pytest.fixture(autouse=True)
def _small_products(monkeypatch):
    monkeypatch.setattr(peaks, "_SECONDS_PER_SIZE", 0)
    monkeypatch.setattr(peaks, "_LAYER_CALLS", 1)


def profile(model, example=ROWS):
    return accel.profile(model, example=example, runs=1)


def flops_by(field, result):
    totals = Counter()
    for row in result.rows:
        totals[getattr(row, field)] += row.flops
    return dict(+totals)


def slices(result, folder):
    """The trace's events, each with the names of those around it, as Perfetto nests them."""
    events = json.loads(result.save_trace(folder / "trace.json").read_bytes())["traceEvents"]
    stack = []
    for event in (each for each in events if each["ph"] != "M"):
        assert event["ph"] == "X" and event["dur"] >= 0 and {"pid", "tid", "name"} <= event.keys()
        start = round(event["ts"] * 1000)
        end = start + round(event["dur"] * 1000)
        stack = [(name, stop) for name, stop in stack if stop > start]
        assert all(end <= stop for _, stop in stack)
        yield event, [name for name, _ in stack]
        stack.append((event["name"], end))


def test_a_plain_module_has_a_row_for_each_operator_and_is_left_as_it_was():
    model = small.make()
    before, stream = pickle.dumps([list(vars(m)) for m in model.modules()]), torch.get_rng_state()
    result = profile(model)
    assert {(row.operator, row.module, row.shapes, row.calls) for row in result.rows} == {
        ("aten::linear", "0", "40x48, 64x48, 64", 1),
        ("aten::tanh", "1", "40x64", 1),
        ("aten::linear", "2", "40x64, 48x64, 48", 1),
        (BETWEEN, "", "", 0),
    }
    assert result.calls == {("model", ""): 1} and list(result.peaks) == ["fp32"]
    assert pickle.dumps([list(vars(m)) for m in model.modules()]) == before
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 6, 3, stride=2, padding=(1, 0), groups=2), (2, 4, 9, 8)),
        (nn.Conv2d(4, 6, 3, padding="same", dilation=2), (4, 9, 8)),
        (nn.Conv1d(4, 6, 5), (2, 4, 9)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), (2, 4, 5, 5)),
        (nn.Linear(8, 3, bias=False), (2, 5, 8)),
        (models.Applying(lambda x: torch.einsum("bij,bkj->bik", x, x)), (2, 5, 8)),
    ],
)
def test_flops_are_those_that_pytorch_counts(layer, shape):
    model, x = nn.Sequential(layer), torch.ones(shape)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert flops_by("module", profile(model, {"input": x})) == {"0": counter.get_total_flops()}


@pytest.mark.parametrize("backend", AVAILABLE)
def test_compiled_code_is_what_is_profiled(backend, tmp_path):
    layers = nn.Conv2d(8, 16, 3, stride=2, padding=(1, 0)), nn.Softmax(1), nn.Linear(4, 24)
    model = accel.compile(nn.Sequential(*layers).eval(), backend, precision="fp32", strict=True)
    result = profile(model, {"input": torch.ones(2, 8, 10, 9)})
    flops = {"0": 2 * 2 * 5 * 4 * 16 * 8 * 9, "2": 2 * 2 * 16 * 5 * 4 * 24}
    record = accel.report(model)["model"]
    assert (record.compiled_calls, record.eager_calls, record.builds + record.cache_hits) == (
        3,
        0,
        1,
    )
    assert result.backends == {"model": backend}
    assert sum(row.flops for row in result.rows) == sum(flops.values())
    if backend in ("eager", "tvm"):
        assert flops_by("module", result) == flops
    if backend == "inductor":
        assert any("softmax" in row.operator and "::" not in row.operator for row in result.rows)
    assert all("model" in around for event, around in slices(result, tmp_path) if event["ts"])


@pytest.mark.skipif("tvm" not in AVAILABLE, reason="needs TVM")
def test_tvm_kernels_have_their_names_schedules_and_peak(tmp_path):
    model = nn.Sequential(OrderedDict(conv=nn.Conv2d(32, 32, 3, padding=1))).eval()
    accel.compile(model, "tvm", strict=True)
    result = profile(model, {"input": torch.ones(1, 32, 8, 8)})
    if accel.report(model)["model"].library_share:
        pytest.skip("the kernel templates need AVX2")
    [row] = [row for row in result.rows if row.flops]
    assert result.share_of_peak(row) <= 1.0001
    assert row.operator.startswith("Winograd_") and "f4" in row.schedule
    assert (row.module, row.arithmetic, row.flops) == ("conv", "int16", 2 * 64 * 32 * 32 * 9)
    assert result.share_of_peak(row) == row.flops // 4 / row.seconds / result.peaks["int16"]
    [(event, around)] = [x for x in slices(result, tmp_path) if x[0]["name"] == row.operator]
    assert around[-1] == "model"
    assert event["args"]["shapes"].startswith("32x32x3x3, 1x64x32")
    assert event["args"]["module"] == "conv"


@pytest.mark.skipif("tvm" not in AVAILABLE, reason="needs TVM")
def test_each_arithmetic_of_an_int8_model_has_its_peak():
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 32)).eval()
    accel.compile(model, "tvm", precision="int8", strict=True)
    result = profile(model, {"input": torch.ones(40, 128)})
    if accel.report(model)["model"].library_share:
        pytest.skip("the kernel templates need AVX2")
    shares = {row.arithmetic: result.share_of_peak(row) for row in result.rows if row.flops}
    assert shares.keys() == {"int8", "int16"} and all(shares.values())


def test_a_pipeline_with_a_thousand_steps_by_default_is_cut_short(monkeypatch):
    monkeypatch.setattr("accel.tools.profiling._MOST_DEFAULT_STEPS", 2)
    result = accel.profile(models.ddpm(), runs=1)
    assert result.calls["unet", ""] == 2 and "not the pipeline's 1000" in repr(result)


def test_a_component_that_falls_back_says_so_and_shows_its_layers(undivided):
    model = accel.compile(small.make(), "eager")
    model[1].register_forward_hook(lambda *_: None)
    with pytest.warns(accel.FallbackWarning):
        result = profile(model)
    assert "fell back" in repr(result) and "has a forward hook" in repr(result)
    assert [row.module for row in result.rows if row.operator == "aten::tanh"] == ["1"]


def test_kernels_in_regions_are_given_to_their_modules():
    model = accel.compile(small.make(), "tvm")
    model[1].register_forward_hook(lambda *_: None)
    rows = profile(model).rows
    assert sorted(row.module for row in rows if row.flops) == ["0", "2"]
    assert not any(row.operator.startswith("aten::") for row in rows if row.flops)


def test_a_pipeline_has_its_components_apart(tmp_path):
    result = profile(models.stable_diffusion(), {"num_inference_steps": 2})
    calls = {name: count for (name, _), count in result.calls.items()}
    assert calls == {"pipeline": 1, "text_encoder": 2, "unet": 2, "vae.decoder": 1}
    attention = [row for row in result.rows if row.operator.endswith("product_attention")]
    assert all(row.flops and "att" in row.module for row in attention) and attention
    assert ["pipeline", "unet"] in [
        a for e, a in slices(result, tmp_path) if e["name"] == "conv_in"
    ]


@pytest.mark.parametrize("backend", [None, "eager"])
def test_prefill_and_decode_are_apart(backend):
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, vocab_size=50)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    if backend:
        accel.compile(model.eval(), backend, strict=True)
    example = dict(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=4, min_new_tokens=4)
    result = profile(model, example)
    assert result.calls == {("generate", ""): 1, ("model", "prefill"): 1, ("model", "decode"): 3}
    heads = [row for row in result.rows if row.module == "lm_head" and row.flops]
    assert {row.phase: row.calls for row in heads} == {"prefill": 1, "decode": 3}


def test_what_pytorch_has_compiled_itself_keeps_working():
    graphs = []
    traced = torch.compile(small.make(), backend=lambda graph, _: graphs.append(graph) or graph)
    # torch 2.16 has no TorchScript tracer.
    scripted = getattr(torch.jit, "trace", lambda model, _: model)(small.make(), ROWS["input"])
    model = nn.Sequential(traced, scripted)
    assert sum(row.flops for row in profile(model).rows) == 4 * LAYER_FLOPS
    assert len(graphs) == 1


def test_tables_add_up_and_names_stay_text(tmp_path):
    name = '<b>"x"\\'
    layers = {name: nn.Linear(48, 48), "b": nn.Tanh(), "c": nn.ReLU(), "d": nn.ReLU()}
    result = profile(nn.Sequential(OrderedDict(layers)))
    assert name in repr(result) and name not in result._repr_html_()
    assert name in [event["name"] for event, _ in slices(result, tmp_path)]
    for by, top, lines in [("operator", None, 4), ("module", None, 5), ("shape", 1, 2)]:
        table = result.table(by, top)
        shares = [float(line[table.header.index("share")][:-1]) for line in table.rows]
        assert len(shares) == lines and sum(shares) == pytest.approx(100, abs=0.3)


def test_a_model_in_training_mode_keeps_its_statistics():
    model = nn.Sequential(nn.BatchNorm1d(48))
    before = copy.deepcopy(model.state_dict())
    profile(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_component_whose_layers_alone_are_called_has_a_line():
    pipe = models.ddpm()

    class OneLayer(type(pipe)):
        def __call__(self):
            return self.unet.conv_in(torch.ones(1, self.unet.conv_in.in_channels, 4, 4))

    summary = profile(OneLayer(**pipe.components), {}).summary()
    [line] = [dict(zip(summary.header, x, strict=True)) for x in summary.rows if x[0] == "unet"]
    assert (line["calls"], line["ms a call"]) == ("0", "-")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_residual_is_not_taken_for_onednns_weight():
    linear, weight = torch.ops.mkldnn._linear_pointwise, torch.ones(64, 48)
    for layer in (
        lambda x: linear(x, weight, None, "relu", [], ""),
        lambda x: linear.binary(x, torch.ones(40, 64), weight, None, "add"),
    ):
        result = profile(nn.Sequential(models.Applying(layer)))
        assert flops_by("module", result) == {"0": LAYER_FLOPS}


def test_overhead_that_stays_in_the_rows_is_not_said_to_be_out():
    result = replace(profile(small.make()), seconds=1.0, profiled_seconds=1.13)
    for seconds, fate in [(1.0, "not counted in them"), (1.06, "60.00 ms is still in them")]:
        assert fate in repr(replace(result, rows=[replace(result.rows[0], seconds=seconds)]))


def test_mistakes_name_their_remedy(tmp_path):
    model = small.make()
    result = profile(model)
    mistakes = {
        "Expected a model": lambda: profile("a name"),
        "Pass its keyword arguments": lambda: accel.profile(model),
        "fails on the example": lambda: profile(model, {"input": torch.ones(3)}),
        "at least 1, not 0": lambda: accel.profile(model, example=ROWS, runs=0),
        "Choose one of: operator": lambda: result.table("layer"),
        "or None, not 0": lambda: result.table(top=0),
        "Cannot write .*Is a directory": lambda: result.save_trace(tmp_path),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(accel.AccelError, match=message):
            mistake()
    with torch.profiler.profile(), pytest.raises(accel.AccelError, match="Another profiler"):
        profile(model)
