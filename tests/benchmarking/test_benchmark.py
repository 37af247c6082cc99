"""The times of such small models mean nothing, but all that is reported beside them does."""

import os
import pickle
import statistics
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

import accel
from accel import machine
from accel.model import calling
from accel.store import Store
from accel.tools.benchmarking import contenders, transfer
from accel.tools.benchmarking.cases import find_cases
from accel.tools.benchmarking.outputs import Output
from accel.tools.benchmarking.process import Process
from accel.tools.benchmarking.schema import Method
from accel.tools.benchmarking.worker import Worker
from tests import models

CPU = torch.device("cpu")
X = {"x": torch.ones(1, 8)}
SHARED = dict(target=None, precision="auto", components=None, options=None, strict=False)


@models.seeded
def small():
    class Local(torch.nn.Linear):  # Like a notebook's class, it cannot be imported.
        def forward(self, x):
            return super().forward(x).tanh()

    return Local(8, 8)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A compiled model, what it was before it was measured, and the results."""
    site = tmp_path_factory.mktemp("site")
    (site / "faulty-1.dist-info").mkdir()
    (site / "faulty-1.dist-info" / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (site / "faulty-1.dist-info" / "entry_points.txt").write_text(
        "[accel.backends]\nfaulty = tests.benchmarking.faulty:FaultyBackend\n"
    )
    model = accel.compile(small(), "eager", strict=True)
    before = calling.run(model, X), accel.report(model), torch.get_rng_state()
    children = psutil.Process().children()
    backends = [
        {"backend": "faulty", "name": fault, "options": {"fault": fault}}
        for fault in ("refusal", "crash")
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        sweep = {"x": [torch.ones(1, 8), torch.ones(2, 8)]}
        results = accel.benchmark(model, backends, sweep=sweep, repeats=2, flush_cache=True)
        assert set(psutil.Process().children()) <= set(children)
        greedy = {"backend": "faulty", "options": {"fault": "memory"}, "strict": True}
        starved = accel.benchmark(model, greedy, example=X, repeats=1)
    rows = {(row.contender, row.case): row for row in results.rows}
    return model, before, rows, starved


def test_a_row_has_its_runs_and_what_follows_from_them(measured):
    eager, row = (measured[2][name, "x=float32[2x8]"] for name in ("eager", "refusal"))
    assert (row.status, row.builds, row.eager_calls, row.relative_error) == ("ok", 1, 0, 0)
    assert row.compiled_calls == len(row.time.samples) + 1  # The warm-up is not among the runs.
    first, median, third = statistics.quantiles(row.time.samples, method="inclusive")
    assert (row.time.median, row.time.iqr) == pytest.approx((median, third - first))
    assert row.speedup == eager.time.median / row.time.median
    assert min(row.build_seconds, row.warmup_seconds, row.peak_bytes) > 0
    # The user's model is compiled, and the baseline is not.
    assert (eager.compiled_calls, eager.build_seconds) == (0, None)


def test_a_row_that_fell_back_says_why(measured):
    row = measured[2]["refusal", "x=float32[1x8]"]
    assert (row.status, row.compiled_calls) == ("fell back", 0)
    assert "dislikes a batch of one" in row.note


def test_a_crash_is_one_row_and_the_next_case_is_measured(measured):
    crashed, later = (measured[2]["crash", f"x=float32[{batch}x8]"] for batch in (1, 2))
    assert (crashed.status, crashed.time) == ("failed", None)
    assert "crashed" in crashed.note and "last words" in crashed.note
    assert later.status == "ok" and later.compiled_calls


def test_running_out_of_memory_is_one_row(measured):
    assert [row.status for row in measured[3].rows] == ["ok", "out of memory"]
    assert "out of memory" in repr(measured[3])


def test_the_model_and_the_random_stream_are_left_as_they_were(measured):
    model, (result, report, stream), *_ = measured
    assert accel.report(model) == report
    assert torch.equal(calling.run(model, X), result)
    after = accel.report(model)["model"]
    assert (after.compiled_calls, after.builds) == (2, report["model"].builds)
    assert torch.equal(torch.get_rng_state(), stream)


def test_a_prepared_contender_runs_on_a_reloaded_model():
    def double(model):
        model.register_forward_hook(lambda module, args, result: 2 * result)

    model = small()
    model.lock = threading.Lock()  # It cannot be pickled.
    peer = {"backend": None, "name": "doubled", "prepare": double}
    results = accel.benchmark(model, peer, example=X, reload=lambda: small(), repeats=1)
    row = results.rows[1]
    assert (row.contender, row.compiled_calls) == ("doubled", 0)
    assert row.relative_error == pytest.approx(1) and row.startup_peak_bytes > 0


def test_a_contender_that_takes_too_long_is_stopped():
    (row,) = accel.benchmark(small(), [], example=X, timeout=0.01).rows
    assert row.status == "failed" and "stopped after 0.01 s" in row.note


def test_an_example_that_eager_rejects_is_an_error():
    with pytest.raises(accel.AccelError, match=r"fails on the example .*shapes"):
        accel.benchmark(small(), [], example={"x": torch.ones(3)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"example": None}, "Pass `example`"),
        ({"example": []}, "is empty"),
        ({"example": {"x": threading.Lock()}}, "cannot be copied to another process"),
        ({"backends": [{"bakend": "tvm"}]}, "Unknown key 'bakend'"),
        ({"backends": "tvm", "options": "fast"}, "options must be a dict"),
        ({"sweep": {"x": 3}}, "lists of values"),
        ({"sweep": {("x", "y"): [1]}}, "lists of values"),
        ({"labels": ["a", "b"]}, "one for each example"),
        ({"backends": {"backend": None, "prepare": "fast"}}, "prepare must be a function"),
        ({"backends": {"backend": None, "dtype": "fp16"}}, "dtype must be a floating-point"),
        ({"backends": [None]}, "Unknown backend None"),
        ({"vary": ["x"]}, "vary must be a function"),
        ({"repeats": 0}, "at least 1"),
        ({"timeout": None}, "positive number"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.benchmark(small(), **{"example": X} | arguments)


def test_16_bits_run_eagerly_only_where_the_processor_has_them():
    resolved = contenders.resolve({"model": small().bfloat16()}, CPU, None, True, SHARED)
    baseline, plain, half, sdpa, *compiled = resolved
    lacking = not machine.has_bf16()
    assert (baseline.dtype == torch.float32, bool(baseline.note), half.skipped) == (lacking,) * 3
    assert sdpa.dtype == (torch.float32 if lacking else torch.bfloat16)
    assert [each.compile["strict"] for each in compiled] == [lacking] * 3
    assert [each.plain_attention for each in (plain, half, sdpa)] == [True, True, False]


def in_this_process(model, example, contender, vary=None):
    """Return a contender's copy of the model, prepared, and the preparation."""
    store, worker = Store(), Worker()
    store.require_usable()
    with transfer.save(model, find_cases(model, example, None, None), CPU, store, vary) as saved:
        own = replace(saved, descriptor=os.dup(saved.descriptor))
        worker.load(own, contender, Method(1, 1, False, 0))
    return worker, worker.prepare(0)


def test_varied_inputs_change_with_each_call_and_the_others_are_the_same_tensors():
    calls = []

    def watch(model):
        model.register_forward_pre_hook(
            lambda _, args, given: calls.append(given), with_kwargs=True
        )

    worker, _ = in_this_process(
        torch.nn.Bilinear(8, 8, 1),
        {"input1": X["x"], "input2": X["x"]},
        contenders.Contender("watched", prepare=watch),
        vary=lambda example, number: {"input1": example["input1"] * number},
    )
    worker.turn()
    assert [call["input1"][0, 0] for call in calls] == list(range(1, len(calls) + 1))
    assert len(calls) > 1 and all(call["input2"] is calls[0]["input2"] for call in calls)


def test_a_copy_in_another_dtype_draws_the_same_picture():
    pipe, example = models.ddpm(), {"num_inference_steps": 1, "output_type": "np"}
    eager = Output.of(pipe, example, calling.run(pipe, example), None)
    _, wide = in_this_process(pipe, example, contenders.Contender("wide", dtype=torch.float64))
    assert 60 < wide.output.psnr(eager) < float("inf")


def test_the_hooks_that_transformers_leaves_on_a_used_model_work_in_its_copy():
    model, example = (
        models.clip(),
        {"input_ids": torch.ones(1, 4).long(), "output_hidden_states": True},
    )
    eager = Output.of(model, example, calling.run(model, example), None)
    compiled = contenders.Contender("compiled", {"backend": "eager", "strict": True})
    worker, preparation = in_this_process(model, example, compiled)
    assert len(eager.values) == 5 and preparation.output.relative_error(eager) < 1e-6
    assert worker.usage().records["model"].compiled_calls == 1


@pytest.mark.parametrize("whole", [True, False])
def test_the_baseline_is_eager_even_after_torch_compile(whole):
    model = models.Applying(lambda x: x + torch.compiler.is_compiling())
    if whole:
        model = torch.compile(model, backend="eager")
    else:
        model.forward = torch.compile(model.forward, backend="eager")
    _, preparation = in_this_process(model, X, contenders.Contender("eager"))
    assert torch.equal(preparation.output.values[0], X["x"])


def test_a_language_model_has_its_first_token_apart_from_the_later_ones():
    model, ids = models.language_model(), torch.tensor([[5, 6, 7]])
    example = {"input_ids": ids, "max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 2}
    worker, preparation = in_this_process(model, example, contenders.Contender("eager"))
    assert torch.equal(preparation.output.tokens, model.generate(**example)[:, 3:])
    torch.testing.assert_close(preparation.output.values[0][0], model(ids).logits[0, -1])
    calls = {name: count for name, (count, _) in worker.turn()[0].parts.items()}
    assert calls == {"first token": 1, "each later token": 3}


def test_a_busy_process_ends_when_its_caller_is_gone(tmp_path):
    class Hangs:
        def __reduce__(self):
            return time.sleep, (600,)

    with (tmp_path / "model").open("w") as file, closing(Process(file.fileno(), 60)) as process:
        process._connection.send_bytes(pickle.dumps(Hangs()))
        process._connection.close()
        assert process._child.wait(timeout=120) == 1


def test_a_sweep_over_numpy_values_names_its_cases():
    cases = find_cases(small(), X, {"n": np.arange(2)}, None)
    assert [case.label for case in cases] == ["n=0", "n=1"]


def test_psnr_and_token_agreement_follow_their_definitions():
    grey, lighter = (Output([torch.full([4], level)], True) for level in (0.5, 0.6))
    assert lighter.psnr(grey) == pytest.approx(20)
    assert lighter.relative_error(grey) == pytest.approx(0.2)
    texts = [[1, 2, 3, 4]], [[1, 2, 9, 4]], [[1]]
    eager, astray, short = (Output([], tokens=torch.tensor(text)) for text in texts)
    assert [each.token_agreement(eager) for each in (eager, astray, short)] == [1, 0.5, 0.25]
