"""backend="auto", shown on a plug-in that outranks the rest and is slow on purpose."""

import os
import subprocess
import sys
import time

import pytest
import torch
from accel_backends.eager import EagerBackend, EagerCompiler, EagerExecutable
from torch import nn

import accel
from accel import registry
from accel.dispatch import contest, race
from accel.dispatch.contexts import CallContext
from tests.contract import small

SLEEP = {"seconds": 0.0}
MINUTE = 60


class SleepyExecutable(EagerExecutable):
    def __call__(self, weights, inputs):
        time.sleep(SLEEP["seconds"])
        return super().__call__(weights, inputs)


class SleepyCompiler(EagerCompiler):
    made = 0

    def __init__(self, settings):
        super().__init__(settings)
        SleepyCompiler.made += 1

    def load(self, context, folder):
        return SleepyExecutable(context.graph(), widen=True)


class SleepyBackend(EagerBackend):
    def rank(self, device):
        return 10_000

    def compiler(self, settings):
        return SleepyCompiler(settings)


class Dawdling(nn.Module):
    """Its graph leaves out the Python that takes all of its time."""

    def forward(self, x):
        return x * (sum(range(3_000_000)) > 0)


@pytest.fixture
def auto(tmp_path, monkeypatch):
    metadata = tmp_path / "sleepy-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: sleepy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[accel.backends]\nsleepy = sleepy:SleepyBackend\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "sleepy", sys.modules[__name__])
    monkeypatch.setitem(SLEEP, "seconds", 0.2)
    monkeypatch.setattr(race, "_PATIENCE_SECONDS", 0)
    small.run(small.make())  # PyTorch's first call is slow.
    return lambda model, **settings: accel.compile(model, work_dir=tmp_path, **settings)


def calls(model):
    record = accel.report(model)["model"]
    return record.compiled_calls, record.eager_calls


def forbid_eager_runs_on_the_side(monkeypatch):
    monkeypatch.setattr(
        CallContext, "run_eagerly", lambda context: pytest.fail("it ran eagerly on the side")
    )


def test_the_highest_rank_that_accepts_the_settings_is_chosen(auto, tmp_path):
    def chosen(**settings):
        return accel.report(auto(small.make(), **settings))["model"].backend

    assert chosen() == "sleepy"
    assert chosen(target="llvm -mcpu=x86-64") == chosen(options={"dump_ir": tmp_path}) == "tvm"
    with pytest.raises(accel.AccelError, match=r"accepts.*sleepy: Unknown option.*tvm: .*dump_ir"):
        chosen(options={"speed": 11})


def test_the_compiler_that_accepts_the_settings_is_the_one_that_builds(auto):
    earlier = SleepyCompiler.made
    small.run(auto(small.make(), strict=True))
    assert SleepyCompiler.made == earlier + 1


def test_a_slower_build_yields_to_eager_here_and_in_later_runs(auto):
    for builds in (1, 0):
        model = auto(small.make())
        with pytest.warns(accel.FallbackWarning, match="faster than its sleepy build") as warned:
            for _ in range(2):
                assert torch.equal(small.run(model), small.run(small.make()))
        record = accel.report(model)["model"]
        assert (calls(model), len(warned), record.builds + record.cache_hits) == ((0, 2), 1, builds)
        assert 'backend="sleepy"' in record.reason
        assert not accel.model.swap.handler_of(model)._builds._builds
        SLEEP["seconds"] = 0.0


@pytest.mark.parametrize(("seconds", "winner"), [(0.05, "rival"), (0.0, "sleepy")])
def test_on_a_gpu_the_backends_are_timed_once(auto, monkeypatch, seconds, winner):
    """The CPU stands for a GPU, and an eager backend that takes 20 ms for the rival."""

    class Rival(EagerBackend):
        def compiler(self, settings):
            compiler = super().compiler(settings)
            compiler.load = lambda context, _: Dozing(context.graph(), widen=True)
            return compiler

    class Dozing(EagerExecutable):
        def __call__(self, weights, inputs):
            time.sleep(0.02)
            return super().__call__(weights, inputs)

    monkeypatch.setattr(contest, "TIMED_DEVICES", ("cpu",))
    ranked = [("sleepy", SleepyBackend()), ("rival", Rival())]
    monkeypatch.setattr(registry, "ranked", lambda device: ranked)
    for SLEEP["seconds"] in (seconds, 0.05 - seconds):  # The first process's winner stays.
        model = auto(small.make(), strict=True)
        assert torch.allclose(small.run(model), small.run(small.make()))
        assert (accel.report(model)["model"].backend, calls(model)) == (winner, (1, 0))
        assert len(accel.model.swap.handler_of(model)._builds._builds) == 1


def test_the_choice_is_made_anew_on_another_device(auto, monkeypatch):
    SLEEP["seconds"] = 0.0
    ranked = {"cuda": [("eager", EagerBackend())], "cpu": [("sleepy", SleepyBackend())]}
    monkeypatch.setattr(registry, "ranked", lambda device: ranked[device.type])
    monkeypatch.setattr(accel.api, "device_of", lambda module: torch.device("cuda", 0))
    model = auto(small.make(), strict=True)
    assert accel.report(model)["model"].backend == "eager"
    small.run(model)
    assert (accel.report(model)["model"].backend, calls(model)) == ("sleepy", (1, 0))


def test_a_faster_build_is_kept_and_never_timed_again(auto, monkeypatch):
    SLEEP["seconds"] = 0.0
    for _ in range(2):
        model = auto(Dawdling())
        assert model(torch.ones(1)) == 1
        assert calls(model) == (1, 0)
        SLEEP["seconds"] = 0.2
        forbid_eager_runs_on_the_side(monkeypatch)


@pytest.mark.parametrize("settings", [dict(backend="sleepy"), dict(strict=True)])
def test_a_named_backend_or_strict_keeps_a_build_that_has_lost(auto, settings):
    with pytest.warns(accel.FallbackWarning):
        small.run(auto(small.make()))
    model = auto(small.make(), **settings)
    small.run(model)
    assert calls(model) == (1, 0)


def test_a_long_calls_new_size_follows_the_size_that_was_checked(auto, monkeypatch):
    monkeypatch.setattr(race, "LONG_SECONDS", 0)
    model = auto(small.make())
    with pytest.warns(accel.FallbackWarning, match="faster"):
        small.run(model)
    forbid_eager_runs_on_the_side(monkeypatch)
    small.run(model, rows=7)
    assert calls(model) == (0, 2)


def test_emulated_16_bits_are_not_timed(auto, monkeypatch):
    monkeypatch.setattr(accel.machine, "has_bf16", lambda: False)
    model = auto(nn.Tanh())
    assert model(torch.ones(4, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert calls(model) == (1, 0)


@pytest.fixture
def wait(monkeypatch):
    """Move the calendar on."""

    def wait(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return wait


@pytest.fixture
def eager_runs(monkeypatch):
    """The runs on the side, the check's among them. The nth sleeps for `delays[n]`."""
    runs, delays, run_eagerly = [], {}, CallContext.run_eagerly

    def run(context):
        time.sleep(delays.get(len(runs), delays.get("others", 0)))
        runs.append(context)
        return run_eagerly(context)

    monkeypatch.setattr(CallContext, "run_eagerly", run)
    return runs, delays


@pytest.mark.filterwarnings("ignore::accel.FallbackWarning")
@pytest.mark.parametrize("same_process", [True, False])
def test_a_loss_expires_and_lasts_longer_once_it_is_confirmed(auto, wait, eager_runs, same_process):
    model, (_, delays) = auto(small.make()), eager_runs

    def is_compiled_after(seconds):
        wait(seconds)
        current = model if same_process else auto(small.make())
        before = calls(current)[0]
        torch.testing.assert_close(small.run(current), small.run(small.make()))
        return calls(current)[0] > before

    assert not is_compiled_after(0)
    assert not is_compiled_after(16 * MINUTE)
    SLEEP["seconds"], delays["others"] = 0.0, 0.1
    assert not is_compiled_after(50 * MINUTE)
    assert is_compiled_after(11 * MINUTE)
    assert is_compiled_after(0)


def test_a_loss_that_a_new_size_took_over_expires_too(auto, wait, eager_runs, monkeypatch):
    monkeypatch.setattr(race, "LONG_SECONDS", 0)
    model, (_, delays) = auto(small.make()), eager_runs
    with pytest.warns(accel.FallbackWarning, match="faster"):
        small.run(model), small.run(model, rows=7)
    SLEEP["seconds"], delays["others"] = 0.0, 0.1
    wait(16 * MINUTE)
    small.run(model, rows=7), small.run(model, rows=9)
    assert calls(model) == (2, 2)


@pytest.mark.parametrize("long_seconds", [0, 10])
@pytest.mark.parametrize("lucky", [0, 1])
def test_one_lucky_run_of_eager_wins_nothing(auto, eager_runs, monkeypatch, lucky, long_seconds):
    monkeypatch.setattr(race, "LONG_SECONDS", long_seconds)
    monkeypatch.setattr(race, "_TURN_RUNS", 1)
    eager_runs[1].update({lucky: 0, "others": 0.6})
    model = auto(small.make())
    small.run(model)
    assert calls(model) == (1, 0)


def test_a_slow_check_hides_no_loss(auto, eager_runs):
    eager_runs[1][0] = 0.5
    model = auto(small.make())
    with pytest.warns(accel.FallbackWarning, match="faster"):
        assert torch.equal(small.run(model), small.run(small.make()))


def test_a_long_call_with_a_clear_lead_runs_eagerly_only_for_its_check(auto, eager_runs):
    runs, delays = eager_runs
    SLEEP["seconds"], delays[0] = 0.0, 2 * race.LONG_SECONDS
    model = auto(small.make())
    small.run(model)
    assert (calls(model), len(runs)) == ((1, 0), 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it pins processes to a core")
def test_a_build_that_waits_for_a_core_has_not_lost(auto, wait, monkeypatch):
    """Giving way to a busy program costs a time slice, as a thread pool's barrier does."""
    run, cores = SleepyExecutable.__call__, os.sched_getaffinity(0)

    def giving_way(*arguments):
        for _ in range(20):
            os.sched_yield()
        return run(*arguments)

    monkeypatch.setattr(SleepyExecutable, "__call__", giving_way)
    SLEEP["seconds"], model = 0.0, auto(small.make())
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            small.run(model)
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)
    assert calls(model) == (1, 0)

    SLEEP["seconds"] = 0.5  # Nor has it won.
    wait(16 * MINUTE)
    with pytest.warns(accel.FallbackWarning, match="faster"):
        small.run(model)


def test_a_race_draws_no_random_numbers_and_calls_no_hook(auto):
    model, seen = auto(small.make()), []
    model.register_forward_hook(lambda *_: seen.append(1))
    state = torch.get_rng_state()
    with pytest.warns(accel.FallbackWarning, match="faster"):
        small.run(model)
    assert seen == [1]
    assert torch.equal(torch.get_rng_state(), state)
