import csv
from pathlib import Path

import pytest
from PIL import Image

import accel
from accel.cli import bench
from tests.benchmarking.test_results import STORED

PROMPTS = ["=1+1", "<b>café</b> $x^$"]


def test_a_sweep_over_a_prompt_file_reuses_builds_and_keeps_prompts_as_text(run):
    Path("prompts.txt").write_text("\ufeff" + "\r\n\r\n".join(PROMPTS), "utf-8")
    printed = run(
        "bench sd --backend eager:precision=fp32 --components unet --prompts prompts.txt "
        "--sweep steps=1,2 --repeats 1 --work-dir builds --json r.json --csv r.csv --chart r.png"
    )
    results = accel.Benchmark.load("r.json")
    assert printed == f"{results}\n"
    assert list(results.cases) == [f"{prompt}, steps={n}" for prompt in PROMPTS for n in (1, 2)]

    rows = [row for row in results.rows if row.contender == "captured eager precision=fp32"]
    assert [(row.builds, row.parts["unet"].calls) for row in rows] == [
        (1, 1),
        (0, 2),
        (0, 1),
        (0, 2),
    ]
    for row in rows:
        assert (row.status, row.eager_calls) == ("ok", 0) and row.compiled_calls
        assert row.psnr > 60
        backends = {name: part.backend for name, part in row.parts.items()}
        assert backends == {"text_encoder": None, "unet": "eager", "vae.decoder": None}

    with open("r.csv", encoding="utf-8", newline="") as file:
        cases = {line["case"] for line in csv.DictReader(file)}
    assert cases >= {"'=1+1, steps=1", f"{PROMPTS[1]}, steps=2"}
    assert "&lt;b&gt;café" in results._repr_html_() and "<b>café" not in results._repr_html_()
    assert Image.open("r.png").format == "PNG"


def test_a_closed_pipe_and_a_file_that_fails_cost_no_other_file(run, monkeypatch):
    def closed(*_, **__):
        Path("r.json").mkdir()
        raise BrokenPipeError

    monkeypatch.setattr(accel, "benchmark", lambda *_, **__: accel.Benchmark.load(STORED))
    monkeypatch.setattr(bench, "print", closed, raising=False)
    assert "Cannot write r.json" in run("bench resnet --json r.json --csv r.csv", status=1)
    assert "4: +compile" in Path("r.csv").read_text()


def test_no_label_names_a_seed_that_a_language_model_does_not_get(run, monkeypatch):
    def refuse(*_, labels, **__):
        raise accel.AccelError(" | ".join(labels))

    Path("rows.jsonl").write_text('{"prompt": "a", "seed": 1}\n{"prompt": "b", "seed": 2}')
    monkeypatch.setattr(accel, "benchmark", refuse)
    assert run("bench lm --prompts rows.jsonl", status=1).endswith("error: a | b\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ddpm --backend tmv", "Unknown backend 'tmv'"),
        ("ddpm --backend tvm:precision=fp4", "Unknown precision 'fp4'"),
        ("ddpm --components vae", "unet"),
        ("ddpm --sweep beams=1,2", "takes no beams"),
        ("ddpm --chart chart.gif", ".png, .svg or .pdf"),
        ("ddpm --json rows.jsonl/results.json", "Cannot write"),
        ("lm --prompts rows.jsonl --json rows.jsonl", "named twice"),
        ("lm --prompts rows.jsonl", "rows.jsonl, line 2: GPT2LMHeadModel takes no steps"),
    ],
)
def test_a_mistake_gets_a_message_before_any_work(run, arguments, message):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "steps": 2}')
    assert message in run(f"bench {arguments}", status=1).partition("accel: error: ")[2]
