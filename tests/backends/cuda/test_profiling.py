"""What `torch.profiler` sees of a program on the simulated GPU."""

import torch
from torch import nn

from tests.backends.cuda.harness import check, randn_fp16


def test_under_a_profiler_each_step_is_launched_and_named(planner, gpu):
    module, x = nn.Sequential(*(nn.Linear(24, 24) for _ in range(4))).half(), randn_fp16(5, 24)
    built = check(planner, module, x)
    expected = built(x)[0]
    gpu.calls.clear()
    with torch.profiler.profile(record_shapes=True) as profiler:
        assert torch.equal(built(x)[0], expected)
    kernels = [event for event in profiler.events() if "kernel" in event.kwinputs]
    assert (gpu.calls["cuLaunchKernel"], gpu.calls["cuGraphLaunch"]) == (4, 0)
    assert [each.name for each in kernels] == [s.attrs["symbol"] for s in built.program.plan.steps]
    assert [each.kwinputs["weights"] for each in kernels] == [f"{n}.weight" for n in range(4)]
    assert all(each.kwinputs["flops"] == 2 * 5 * 24 * 24 for each in kernels)
