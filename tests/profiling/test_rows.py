"""The book-keeping, on events with known times."""

from types import SimpleNamespace

import pytest
from torch.autograd import DeviceType

from accel.tools.profiling import overhead
from accel.tools.profiling.marks import Place
from accel.tools.profiling.origins import modules_of
from accel.tools.profiling.rows import BETWEEN, Attribution
from accel.tools.profiling.spans import tree

PLACES = {"whole": Place("pipeline"), "unet": Place("unet")}
COSTS = dict.fromkeys(("module", "operator", "kernel", "scope"), 10e-9)


def event(name, start, end, number=0, linked=0, device=DeviceType.CPU, **facts):
    values = dict(name=name, start_ns=start, end_ns=end, duration_ns=end - start, kwinputs=facts)
    values |= dict(correlation_id=number, linked_correlation_id=linked, device_type=device)
    values |= dict(start_thread_id=1, is_user_annotation=False, shapes=[], dtypes=[])
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


EVENTS = [
    event("aten::ones", 0, 50),
    event("whole", 100, 1100),
    event("unet", 200, 900),
    event("a user's scope", 250, 650),
    event("aten::silu", 300, 600, number=1),
    event("aten::copy_", 400, 500, number=2),
    event("Gemm_1", 700, 800, number=3, kernel=True),
]


def nanoseconds(events, on_gpu=False):
    rows = Attribution(tree(events, PLACES, "whole"), {}, COSTS, on_gpu).rows()
    return {(row.component, row.operator): round(row.seconds * 1e9) for row in rows}


def test_each_moment_is_counted_once_less_the_cost_of_the_events_in_it():
    assert nanoseconds(EVENTS) == {
        ("pipeline", BETWEEN): 300 - 10,
        ("unet", BETWEEN): 300 - 3 * 10,
        ("unet", "aten::silu"): 300 - 10,
        ("unet", "Gemm_1"): 100,
    }


def test_on_a_gpu_a_row_has_the_time_of_the_kernels_that_it_launched():
    launches = [
        event("cudaLaunchKernel", 410, 420, number=3, linked=2),
        event("copy_kernel", 450, 480, linked=2, device=DeviceType.CUDA),
        event("Gemm_1", 750, 1050, linked=3, device=DeviceType.CUDA),
    ]
    assert nanoseconds(EVENTS + launches, on_gpu=True) == {
        ("unet", "aten::silu"): 30,
        ("unet", "Gemm_1"): 300,
    }


@pytest.mark.parametrize(("added", "each"), [(-1.0, 0), (120e-9, 20e-9), (1.0, 40e-9)])
def test_no_more_is_put_down_to_the_profiler_than_its_events_can_cost(monkeypatch, added, each):
    monkeypatch.setattr(overhead, "_costs_in_a_loop", lambda: COSTS)
    costs = overhead.event_seconds(tree(EVENTS, PLACES, "whole"), added)
    assert costs["kernel"] == pytest.approx(each, abs=1e-12)


def test_an_operator_without_weights_is_placed_between_its_neighbours():
    expected = [
        ([], ""),
        (["a.attn.q.weight", "a.attn.k.weight"], "a.attn"),
        ([], "a.attn"),
        (["a.attn.out.weight"], "a.attn.out"),
        ([], ""),
        (["b.time.weight", "c.time.weight"], "b.time"),
    ]
    assert modules_of([weights for weights, _ in expected]) == [module for _, module in expected]
