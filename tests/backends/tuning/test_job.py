"""Real jobs, through `accel.tune` and `accel.compile`."""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import torch
from accel_backends.tvm import TvmBackend
from accel_backends.tvm.cpu.isa import INSTRUCTION_SETS
from accel_backends.tvm.host import host_features
from accel_backends.tvm.tuning.cpu.platform import CpuPlatform
from torch import nn

import accel
from accel.protocol import Budget, Settings
from tests.backends.tuning import jobs


def names(trials):
    return [str((trial["shape"], trial["choice"])) for trial in trials]


def generated_winner(work_dir):
    trials = jobs.lines(work_dir)
    return jobs.as_winner(next(t for t in trials if "trace" in t["choice"] and not t["error"]))


def test_a_job_searches_both_spaces_within_its_budget(finished):
    folder, summary = finished
    trials = jobs.lines(folder)
    assert summary.trials == len(set(names(trials))) == len(trials) == 12
    assert max(Counter(trial["operator"] for trial in trials).values()) <= 8
    assert {trial["choice"]["kernel"] for trial in trials} == {"gemm", "generated"}
    assert [trial["error"] for trial in trials] == [None] * 12


def test_the_summary_has_a_row_for_each_anchor(finished):
    _, summary = finished
    calls = {task.name: task.calls for task in summary.tasks}
    assert calls == {"conv 2x2 8>8, 1x25x25": 2, "dense 8>32, 576 rows": 1}
    assert sum(task.share for task in summary.tasks) == pytest.approx(1)
    assert all(0 < task.after <= task.before for task in summary.tasks)
    for word in ("conv 2x2 8>8", "share", "before", "after", "building", "measuring"):
        assert word in repr(summary) and word.replace(">", "&gt;") in summary._repr_html_()


def test_compile_picks_up_a_generated_record_only_for_its_target(tuned):
    assert "Generated" not in jobs.compiled_kernels(tuned, target="llvm -mcpu=x86-64-v3")
    for path in tuned.rglob("verdicts.jsonl"):
        path.unlink()
    assert jobs.compiled_kernels(tuned) == ["Gemm"] * 3
    jobs.write(tuned, "verdicts.jsonl", generated_winner(tuned))
    assert "Generated" in jobs.compiled_kernels(tuned)
    assert "Generated" not in jobs.compiled_kernels(tuned, target="llvm -mcpu=x86-64-v3")


def test_another_tvms_records_are_kept_and_reported(tuned):
    winner = generated_winner(tuned)
    winner["choice"]["tvm"] = "0.1"
    for path in tuned.rglob("verdicts.jsonl"):
        path.unlink()
    jobs.write(tuned, "verdicts.jsonl", winner)
    with pytest.warns(UserWarning, match="do not fit this version of TVM"):
        assert jobs.compiled_kernels(tuned) == ["Gemm"] * 3
    summary = jobs.tune(tuned, trials=12)
    assert (summary.trials, summary.earlier_trials, summary.unfit_records) == (12, 12, 1)
    assert "1 records do not fit" in repr(summary)
    assert winner in jobs.lines(tuned, "verdicts.jsonl")


def test_a_run_that_is_copied_twice_counts_once(tuned):
    (run,) = tuned.glob("tuning/tvm/*/*")
    shutil.copytree(run, run.with_name("copy"))
    assert jobs.tune(tuned, trials=12).trials == 12
    assert len(jobs.lines(tuned)) == 24


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_stopped_job_leaves_no_process_and_resumes(untuned, stop):
    script = f"from tests.backends.tuning import jobs; jobs.tune({str(untuned)!r})"
    job = subprocess.Popen(
        [sys.executable, "-c", f"import signal as s; s.signal(2, s.default_int_handler); {script}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(untuned.parent)},
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        jobs.wait_until(lambda: len(jobs.lines(untuned)) >= 2 or job.poll() is not None)
        children = psutil.Process(job.pid).children()
        os.killpg(job.pid, stop)
        assert job.wait(60) == -stop
    finally:
        job.kill()

    jobs.wait_until(lambda: all(map(jobs.has_ended, children)), 60)
    before = jobs.lines(untuned)
    assert children and not any(trial["error"] for trial in before)
    (path,) = untuned.rglob("trials.jsonl")
    with path.open("a") as file:
        file.write('{"format": 1, "targ')
    summary = jobs.tune(untuned, trials=len(before) + 1)
    after = names(jobs.lines(untuned))
    assert (summary.earlier_trials, summary.unreadable_lines) == (len(before), 1)
    assert set(names(before)) < set(after) and len(set(after)) == len(after) == len(before) + 1


def test_a_failed_or_wrong_trial_is_never_chosen(untuned, monkeypatch):
    build = CpuPlatform.trial

    def skips_its_work(trial):
        trial["calls"] = []

    def reads_other_weights(trial):
        trial["tensors"][0]["noise"]["seed"] = 99

    def crashes(trial):
        numbers = trial["tensors"][trial["calls"][0]["args"][-2]["tensor"]]
        numbers["values"][-1] = 2**40  # the result's row stride

    def does_not_build(trial):
        raise RuntimeError("no registers left")

    faults = [skips_its_work, reads_other_weights, crashes, does_not_build]

    def faulty(platform, site, choice, folder):
        trial = build(platform, site, choice, folder)
        if choice:
            faults.pop()(trial)
        return trial

    monkeypatch.setattr(CpuPlatform, "trial", faulty)
    summary = jobs.tune(untuned, trials=4)
    errors = sorted(trial["error"][:12] for trial in jobs.lines(untuned))
    assert errors == ["build failed", "the process ", "wrong result", "wrong result"]
    assert (summary.failed_trials, summary.speedup) == (4, 1)
    assert not jobs.lines(untuned, "verdicts.jsonl")


def test_a_job_whose_time_is_up_still_reports(untuned):
    summary = jobs.tune(untuned, seconds=1e-6)
    assert summary.trials == 0 and [task.before for task in summary.tasks] == [None, None]
    assert "0 of 2 tasks" in repr(summary)


def test_a_model_without_products_has_nothing_to_tune(templates, tmp_path):
    summary = accel.tune(nn.ReLU().eval(), example={"input": jobs.picture()}, work_dir=tmp_path)
    assert "Nothing to tune" in repr(summary)


def test_an_example_that_makes_no_call_has_nothing_to_tune(templates, tmp_path):
    compiler = TvmBackend().compiler(Settings(None, torch.device("cpu"), "auto", {}, tmp_path))
    assert "Nothing to tune" in repr(compiler.tune([], Budget(4, 4, 4, None, None)))


def test_targets_that_cannot_be_measured_are_refused(untuned):
    with pytest.raises(accel.AccelError, match="without AVX2"):
        jobs.tune(untuned, target="llvm -mcpu=x86-64")
    if not INSTRUCTION_SETS[0].features <= host_features():
        with pytest.raises(accel.AccelError, match=r"avx512.*`tracker`"):
            jobs.tune(untuned, target="llvm -mcpu=cascadelake")


def test_records_that_cannot_be_written_end_the_job(untuned):
    (untuned / "tuning").write_text("in the way")
    with pytest.raises(accel.AccelError, match="cannot write its files"):
        jobs.tune(untuned, trials=1)
