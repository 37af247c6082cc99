"""Runs the benchmark on toy models. Their times mean nothing, but counts and errors do."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import accel
from accel.machine import has_bf16
from accel.store import Store
from benchmarks.__main__ import main, parse
from benchmarks.models import sample
from benchmarks.peers import openvino
from benchmarks.peers.bf16 import BF16_LABEL
from benchmarks.sections.startup import from_an_empty_store
from benchmarks.summary import Summary

EAGER_BF16 = "eager-bf16" if has_bf16() else "eager-bf16 (emulated)"
ERROR = "Error against eager fp32"


def benchmark(folder, arguments, status=0):
    command = [sys.executable, "-m", "benchmarks", "--tiny", "--work-dir", folder]
    command += ["--out", folder / "out", *arguments.split()]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == status
    document = json.loads((folder / "out" / "results.json").read_text())
    assert document["schema_version"] == 1
    return {(f["table"], f["row"], f["column"]): f["value"] for f in document["figures"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmark")


@pytest.fixture(scope="module")
def figures(folder):
    contenders = "eager accel openvino eager-bf16 accel-fp32"
    arguments = f"--contenders {contenders} --workloads unet picture --language-backends eager"
    return benchmark(folder, arguments)


def test_contenders_are_compared_on_the_same_work(figures, folder):
    for workload in ("UNet step", "4-step picture"):
        ratio = figures["Time", "openvino", workload] / figures["Time", "accel", workload]
        assert figures["accel's speed-up", "over openvino", workload] == pytest.approx(ratio)
        assert 0 < figures[ERROR, "accel", workload] < 1e-2
        assert 0 < figures[ERROR, "openvino", workload] < 5e-2
    assert figures["Report of accel", "unet", "library_share"] == 0
    assert "| over openvino |" in (folder / "out" / "results.md").read_text()


def test_openvino_counts_at_its_fastest_precision(figures, folder):
    results = accel.Benchmark.load(folder / "out" / "compare-unet-step.json")
    times = {row.contender: row.time.median for row in results.rows}
    fastest = min(times[f"openvino:{precision}"] for precision in openvino.PRECISIONS)
    assert figures["Time", "openvino", "UNet step"] == fastest
    assert figures[ERROR, "openvino:f32", "UNet step"] < 1e-4


def test_a_gguf_file_is_timed_beside_diffusers(figures):
    table = "Flux from a Q4_0 GGUF file"
    ours, theirs = (figures[table, row, "3 blocks"] for row in ("accel", "diffusers"))
    assert figures[table, "accel over diffusers", "3 blocks"] == pytest.approx(theirs / ours)
    assert 0 < figures[table, "accel's error", "3 blocks"] < 1e-2


def test_the_chart_names_each_contender(figures, folder):
    chart = (folder / "out" / "times.svg").read_text()
    assert all(name in chart for name in ("accel", "openvino:f32", "eager", "unet"))


def test_the_sample_sets_accel_against_its_fastest_peer(figures):
    case = str(*sample.draw(0, 1, tiny=True))
    peers = ["eager", "openvino", *["eager-bf16"] * has_bf16()]
    fastest = min(figures["sample: Time", case, name] for name in peers)
    lead = fastest / figures["sample: Time", case, "accel"]
    assert figures["sample: accel's speed-up", case, "over the fastest peer"] == pytest.approx(lead)
    errors = "sample: Error against eager fp32", case
    assert 0 < figures[*errors, "accel"] < figures[*errors, EAGER_BF16]


def test_a_sample_follows_its_seed_and_covers_every_model():
    drawn = sample.draw(1, 12)
    assert drawn == sample.draw(1, 12) != sample.draw(2, 12)
    assert [case.model for case in drawn] == 2 * list(sample.SIDES)
    assert all(case.batch * case.width * case.height <= sample.MAX_PIXELS for case in drawn)


def test_threads_and_growth_are_measured(figures):
    assert figures["threads: accel's speed-up", "over accel on 1 thread", "UNet step"] > 0
    small, large = (figures["Growth of a decode", size, "a TFLOP"] for size in ("32x32", "96x96"))
    assert small > 0 < large


def test_a_warm_store_builds_nothing_and_a_second_size_does(figures):
    assert figures["First picture (2 steps)", "empty store", "builds"] == 3
    assert figures["First picture (2 steps)", "warm store, new process", "builds"] == 0
    assert figures["First picture (2 steps)", "warm store, files read from disk", "builds"] == 0
    assert figures["First picture (2 steps)", "then at 40x56", "builds"] > 0


def test_guards_take_a_share_of_the_picture(figures):
    assert 0 < figures["Guards", "4-step picture", "share"] < 1


def test_lower_precision_shows_as_more_error(figures):
    exact, rounded = (figures[ERROR, name, "UNet step"] for name in ("accel-fp32", EAGER_BF16))
    assert exact < 1e-4 < rounded


def test_a_switched_lora_changes_the_picture_without_a_build(figures):
    row = "Next picture (2 steps)", "after switching to another"
    assert figures[*row, "builds"] == 0
    assert figures[*row, "change"] > 1e-3


def test_quality_is_measured_and_its_pictures_saved(figures, folder):
    for row in ("2 DDIM steps", "vae encode", "vae decode"):
        assert 0 < figures[f"{ERROR}, trained weights", row, "accel"] < 1e-2
    assert Image.open(folder / "out" / "vae.png").size == (3 * 32, 32)
    assert Image.open(folder / "out" / "ddim.png").size == (3 * 32, 4 * 32)


def test_a_language_model_is_timed_by_phase_and_its_logits_compared(figures, folder):
    for search in ("2 beams", "greedy"):
        table = f"Language model, 40 + 4 tokens, {search}"
        assert figures[table, "captured eager", "eager's tokens"] == 1
        assert figures[table, "captured eager", "each later token, speed-up"] > 0
    assert (table, "llama.cpp", "first token") in figures or not shutil.which("llama-bench")
    logits = "Error of the logits against eager fp32"
    for phase in ("prefill", "decode"):
        assert figures[logits, "captured eager", phase] < 1e-4 < figures[logits, BF16_LABEL, phase]
    assert len(accel.Benchmark.load(folder / "out" / "language.json").rows) == 4


def test_quantised_weights_are_timed_and_compared_with_eagers(figures):
    pytest.importorskip("torchao")
    errors = "Error of the logits against eager with the same quantised weights"
    for bits in (8, 4):
        table = f"Language model with {bits}-bit weights, 32 + 4 tokens"
        assert figures[table, "accel", "each later token"] > 0
        assert 0 < figures[errors, f"{bits} bits", "decode"] < 1e-2
        assert (table, "llama.cpp", "first token") in figures or not shutil.which("llama-bench")


def test_a_failure_is_recorded_and_the_run_goes_on(tmp_path):
    arguments = "--sections compare --workloads clip --contenders accel inductor --target absent"
    figures = benchmark(tmp_path, arguments, status=1)
    assert "absent" in figures["Failures", "compare, CLIP, accel", "cause"]
    assert figures[ERROR, "inductor", "CLIP"] < 5e-2


def test_no_file_that_a_run_writes_is_replaced_unasked(figures, folder, tmp_path):
    for name in [file.name for file in (folder / "out").iterdir()]:
        (out := tmp_path / name).mkdir()
        (out / name).write_text("earlier")
        with pytest.raises(SystemExit, match=f"{name} exists.*--overwrite"):
            main(["--tiny", "--out", str(out)])
        assert [file.read_text() for file in out.iterdir()] == ["earlier"]


def test_a_run_that_is_told_to_overwrites(tmp_path):
    (tmp_path / "results.md").write_text("earlier")
    Summary(parse(["--out", str(tmp_path), "--overwrite"]))
    assert "accel's backend is tvm" in (tmp_path / "results.md").read_text()


def test_emptying_the_store_spares_other_files(tmp_path):
    plan = parse(["--work-dir", str(tmp_path)])
    Store(plan.store).remember("checks", "key", lambda: 1, "an entry")
    (plan.store / "notes").write_text("mine")
    from_an_empty_store(plan, torch.nn.Identity())
    assert not Store(plan.store).entries() and (plan.store / "notes").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 1000", "Lower --steps"),
        ("--size 800000x800000", "Use a smaller size"),
        ("--cases 1000000000", "Lower --cases"),
    ],
)
def test_an_absurd_plan_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(arguments.split())
    assert message in capsys.readouterr().err
