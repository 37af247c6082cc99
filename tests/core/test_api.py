import copy
import importlib.util
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import accel
from accel.dispatch.records import Record, Report
from accel.store import Store
from tests import models
from tests.contract import small
from tests.contract.pairs import TOLERANCE, distance, draw


@pytest.fixture(scope="module")
def pipe():
    return models.stable_diffusion()


def test_importing_accel_imports_nothing_heavy():
    code = (
        "import accel, sys; accel.backends(); print({'torch', 'tvm', 'diffusers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(backend="tensorrt"), "Unknown backend 'tensorrt'. Choose one of: auto, eager.*tvm"),
        (dict(backend=["tvm"]), "Unknown backend"),
        (dict(target="nvidia/geforce-9000"), "Unknown target.*llvm"),
        (dict(backend="eager", target="llvm"), "takes no target"),
        (dict(precision="fp8"), "Unknown precision 'fp8'. Choose one of: auto, fp32, mixed, int8"),
        (dict(components=["unet", "unte"]), "Unknown component 'unte'.*vae.decoder.*unet"),
        (dict(components=3), "Unknown component 3"),
        (dict(options={"speed": 11}), "Unknown option 'speed'.*dump_ir"),
        (dict(options=["fast"]), "options must be a dict"),
        (dict(example="a cat"), "example must be the keyword arguments"),
        (dict(example={"height": 33, "width": 32}), "fails on the example.*divisible by 8"),
        (dict(work_dir=f"{__file__}/builds"), "Cannot write to the work folder.*ACCEL_WORK_DIR"),
        (dict(work_dir="/proc/accel"), "Cannot write to the work folder /proc/accel"),
        (dict(work_dir=3), "work_dir must be the path"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(pipe, arguments, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.compile(pipe, **arguments)
    assert not accel.report(pipe)
    assert "forward" not in vars(pipe.unet)


def test_bad_input_keeps_an_earlier_compile():
    model = accel.compile(small.make(), "eager")
    with pytest.raises(accel.AccelError, match="cannot run compiled"):
        accel.compile(model, "tvm", example={"input": torch.ones(2, 3)}, strict=True)
    assert accel.report(model)["model"].backend == "eager"


@pytest.mark.parametrize("function", [accel.compile, accel.restore, accel.report])
@pytest.mark.parametrize("thing", ["some/model", None, torch.nn.Linear, torch.ones(2)])
def test_what_is_no_model_is_refused(function, thing):
    with pytest.raises(accel.AccelError, match=r"Expected a model.*from_pretrained"):
        function(thing)


@pytest.mark.parametrize("settings", [dict(backend="tvm"), dict(options={"dump_ir": "ir"})])
def test_a_backend_that_is_not_installed_names_its_extra(monkeypatch, settings):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda m, *a: None if m == "tvm" else find(m, *a)
    )
    assert not accel.backends()["tvm"].available
    with pytest.raises(accel.AccelError, match=r"\[tvm\]"):
        accel.compile(small.make(), **settings)


def test_auto_chooses_tvm_on_the_cpu():
    assert accel.report(accel.compile(small.make()))["model"].backend == "tvm"


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("unet", {"unet"}),
        (["vae"], {"vae.encoder", "vae.decoder"}),
        (("vae.decoder",), {"vae.decoder"}),
    ],
)
def test_components(pipe, names, chosen):
    assert set(accel.report(accel.compile(pipe, components=names))) == chosen
    accel.restore(pipe)


def test_a_component_that_is_assigned_afterwards_shows_as_not_compiled():
    pipe = accel.compile(models.stable_diffusion(), "eager")
    assert "Not compiled" not in str(accel.report(pipe))
    pipe.unet = models.unet()
    assert "unet" not in accel.report(pipe)
    assert str(accel.report(pipe)).endswith("\nNot compiled: unet.")


def test_an_example_builds_now_and_changes_nothing_else():
    pipe, generator = models.stable_diffusion(), torch.Generator().manual_seed(3)
    expected, scheduler = draw(pipe), copy.deepcopy(pipe.scheduler)

    def streams():
        torch_states = [torch.get_rng_state().tolist(), generator.get_state().tolist()]
        return torch_states, random.getstate(), repr(np.random.get_state())

    before = streams()
    accel.compile(pipe, example=[{}, {"guidance_scale": 1.0, "generator": generator}], strict=True)
    assert streams() == before
    assert torch.equal(pipe.scheduler.timesteps, scheduler.timesteps)
    loads = {name: r.builds + r.cache_hits for name, r in accel.report(pipe).items()}
    assert loads == {"unet": 2, "text_encoder": 1, "vae.decoder": 1, "vae.encoder": 0}
    assert accel.report(pipe)["unet"].error < TOLERANCE

    assert distance(draw(pipe), expected) < TOLERANCE
    assert {name: r.builds + r.cache_hits for name, r in accel.report(pipe).items()} == loads
    assert accel.report(pipe)["unet"].compiled_calls == 2


def test_an_example_does_not_train_a_module():
    norm = torch.nn.BatchNorm1d(3)
    with pytest.warns(accel.FallbackWarning, match="in place"):
        accel.compile(norm, example={"input": torch.ones(4, 3)})
    assert norm.num_batches_tracked == 0


def test_a_warm_store_neither_traces_nor_checks(tmp_path, monkeypatch):
    small.run(accel.compile(small.make(), "tvm", work_dir=tmp_path))
    monkeypatch.delattr(accel.capture.attempt, "Recorder")
    monkeypatch.delattr(accel.dispatch.check, "reference")
    model = accel.compile(small.make(), "tvm", work_dir=tmp_path, strict=True)
    assert distance(small.run(model), small.run(small.make())) < TOLERANCE
    record = accel.report(model)["model"]
    assert (record.builds, record.cache_hits, record.compiled_calls) == (0, 1, 1)
    assert 0 < record.error < TOLERANCE
    assert all(path.is_dir() and path.is_relative_to(tmp_path) for path in record.artifacts)


def test_a_store_from_another_processor_or_tvm_is_not_loaded(tmp_path, monkeypatch):
    from accel_backends.tvm import build_setup

    def builds(**settings):
        model = accel.compile(small.make(), "tvm", work_dir=tmp_path, strict=True, **settings)
        assert distance(small.run(model), small.run(small.make())) < TOLERANCE
        return accel.report(model)["model"].builds

    assert builds(target="llvm -mcpu=x86-64") == 1
    assert [builds(), builds()] == [1, 0]
    monkeypatch.setattr(build_setup, "version", lambda package: "0.0")
    assert builds() == 1


def test_a_target_that_is_not_here_builds_now_and_refuses_to_run(tmp_path):
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        pytest.skip("this processor has the target's instructions")
    model, settings = small.make(), dict(target="llvm -mcpu=cascadelake", work_dir=tmp_path)
    with pytest.raises(accel.AccelError, match=r"needs a processor with avx512.*`example`"):
        accel.compile(model, **settings)
    accel.compile(model, example={"input": torch.ones(40, 48)}, **settings)
    assert [entry.kind for entry in Store(tmp_path).entries()].count("builds") == 1
    with pytest.raises(accel.AccelError, match=r"needs a processor with avx512.*accel\.restore"):
        small.run(model)
    with pytest.raises(accel.AccelError, match="needs a processor"):
        model(torch.ones(40, 48))  # With gradients on, which would otherwise run eagerly.
    assert torch.equal(small.run(accel.restore(model)), small.run(small.make()))


@pytest.mark.filterwarnings("error")
def test_the_callers_own_mistake_raises_as_without_accel():
    model = accel.compile(small.make(), "eager")
    with torch.no_grad(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(2, 3))


def test_strict_raises_instead_of_running_eagerly():
    model = accel.compile(small.make(), "eager", strict=True)
    with pytest.raises(accel.AccelError, match=r"model cannot run compiled.*torch\.no_grad"):
        model(torch.ones(2, 48))


def test_a_report_is_a_table_in_which_text_stays_text():
    report = Report(unet=Record("tvm", "auto", error=0.00123, library_share=0.0, reason="<b>hook"))
    header, line = str(report).splitlines()
    assert line.split() == ["unet", "tvm", "auto", *"0000", "1.2e-03", "0.0%", "<b>hook"]
    assert header.index("reason") == line.index("<b>")
    assert "<td>&lt;b&gt;hook</td>" in report._repr_html_()
