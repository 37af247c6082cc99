"""One part of a bundle's check, in a process of its own. It writes its findings as it goes.

python -m scripts.gpu_bundle.parts FINDINGS contract [PYTEST'S ARGUMENTS]
python -m scripts.gpu_bundle.parts FINDINGS CASE CONTENDER
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accel_backends.tvm.cuda.runtime import driver, races
from accel_backends.tvm.cuda.runtime.launcher import Launcher
from accel_backends.tvm.cuda.runtime.session import Session, Workspace, open_device
from accel_backends.tvm.runtime.plan import PLAN, Plan

import accel
from accel.dispatch.check import relative_error
from accel.model.components import find_components
from accel.support.timing import timed
from scripts.gpu_bundle.check import SIMULATED
from scripts.gpu_bundle.prebuilt import DRIVER, ROOT, TILES
from tests.backends.cuda.simulator.driver import Driver, install

CONTRACT = "tests/contract/test_gpu.py"
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
Note = Callable[..., None]


def _with_dynamo(model: Any) -> None:
    """As diffusers advises. A text encoder's results must outlive its next call, so it is left."""
    components: dict[str, Any] = find_components(model)
    for name, module in components.items():
        if name != "text_encoder":
            module.to(memory_format=torch.channels_last).compile(mode="max-autotune", dynamic=False)


_ours = functools.partial(accel.compile, backend="tvm", strict=True)
CONTENDERS: dict[str, Callable[[Any], object]] = {
    "eager": lambda model: None,
    "tvm": _ours,
    "tvm-own-kernels": functools.partial(_ours, options={"library_kernels": False}),
    "inductor": functools.partial(_ours, backend="inductor"),
    "torch.compile": _with_dynamo,
}


@torch.no_grad()
def contend(case: str, contender: str, note: Note) -> None:
    from scripts.gpu_bundle.cases import CASES

    model, call = CASES[case](DEVICE)
    CONTENDERS[contender](model)
    try:
        run = lambda: model(**call)[0].float().cpu()  # noqa: E731
        note(first_seconds=timed(run, DEVICE)[1])
        runs = [timed(run, DEVICE) for _ in range(1 if SIMULATED in os.environ else 5)]
    finally:
        if records := accel.report(model):
            note(report={name: dataclasses.asdict(record) for name, record in records.items()})
    result, reference = runs[-1][0], ROOT / f"{case}.pt"
    if contender == "eager":
        torch.save(result, reference)
    note(seconds=min(seconds for _, seconds in runs))
    if DEVICE.type == "cuda":
        note(peak_bytes=torch.cuda.max_memory_allocated())
    if reference.exists():
        note(error=relative_error([result], [torch.load(reference)]))


def time_tiles(case: str, note: Note) -> None:
    """Each step of this plan is one schedule for one site, whose default comes first."""
    plan = Plan.load(ROOT / TILES / case / PLAN)
    session = Session(Workspace(open_device(0)), DEVICE)
    launcher, device = Launcher(plan, ROOT / TILES / case, session.workspace), session.device
    sites: dict[str, Any] = {}
    with device.active():
        session.workspace.reserve(0, launcher.scratch_bytes)
        for step in plan.steps:
            if is_default := step.attrs["site"] not in sites:
                places = [races.noise(plan, view, session) for view in (*step.args, step.out)]
            device.write(places[-1], torch.tensor(torch.nan))
            seconds = races.seconds(functools.partial(launcher.ours, step.attrs, places), session)
            result = device.read(places[-1]).float().cpu()
            if is_default:
                expected, sites[step.attrs["site"]] = result, {"trials": []}
            site, error = sites[step.attrs["site"]], relative_error([result], [expected])
            site["trials"].append({**step.attrs["choice"], "seconds": seconds, "error": error})
            site["best"] = min(site["trials"], key=lambda x: (x["error"] > 1e-2, x["seconds"]))
            note(sites=sites)


class _Outcomes:
    """A plug-in for pytest. A test that takes its process down with it stays "started"."""

    def __init__(self, note: Note) -> None:
        self._note = note

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note(**{nodeid: {"outcome": "started"}})

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            details = {} if report.passed else {"details": report.longreprtext[-2000:]}
            found = {"outcome": report.outcome, "seconds": report.duration, **details}
            self._note(**{report.nodeid: found})


def main(file: str, part: str, *rest: str) -> int:
    findings: dict[str, Any] = {}

    def note(**more: Any) -> None:
        findings.update(more)
        Path(file).write_text(json.dumps(findings, default=str), encoding="utf-8")

    if capability := os.environ.get(SIMULATED):
        install(ROOT / DRIVER / "libcuda.so.1")
        Driver.current = Driver(int(capability))
    status = 0
    if part == "machine":
        note(python=sys.version, torch=torch.__version__)
        note(gpu=driver.context(0).name, capability=driver.capability(0) / 10)
        note(multiprocessors=driver.multiprocessors(0), driver=driver.call("cuDriverGetVersion"))
    elif part == "contract":
        import pytest

        status = pytest.main([CONTRACT, "-x", "-q", *rest], plugins=[_Outcomes(note)])
        status *= status != pytest.ExitCode.NO_TESTS_COLLECTED
    elif rest[0] == "tiles":
        time_tiles(part, note)
    else:
        contend(part, rest[0], note)
    if Driver.current and Driver.current.faults:
        raise Driver.current.faults[0]
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
