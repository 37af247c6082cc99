import json
from pathlib import Path


def test_it_prints_the_tables_and_writes_the_trace(run):
    printed = run("profile resnet --backend eager --runs 2 --top 50 --by shape --trace new/t.json")
    assert printed.splitlines()[1].split()[:3] == ["model", "eager", "1"]
    assert "aten::conv2d" in printed and "1x3x224x224" in printed
    events = json.loads(Path("new/t.json").read_bytes())["traceEvents"]
    assert "aten::conv2d" in [event["name"] for event in events]


def test_a_language_model_as_pytorch_runs_it(run):
    summary = run("profile lm --no-compile --new-tokens 3 --beams 2 --runs 1").splitlines()[1:4]
    calls = {line.split()[0]: line.split()[1:4] for line in summary}
    assert calls["prefill"] == ["not", "compiled", "1"]
    assert calls["decode"] == ["not", "compiled", "2"]


def test_mistakes_are_refused_before_the_model_is_loaded(run):
    assert "Cannot write sd" in run("profile ./no-such-model --trace sd", status=1)
    assert "Drop --backend" in run("profile ./no-such-model --no-compile --backend tvm", status=1)
