"""Times each product against PyTorch's kernel, on noise, when its build is first loaded.

The store keeps the first verdict, so that one seed gives the same bits in every process.
"""

from __future__ import annotations

import functools
import json
import time
from dataclasses import replace
from pathlib import Path

import torch

from accel.errors import UnsupportedError
from accel.protocol import Context

from ...runtime.dtypes import torch_dtype
from ...runtime.plan import Plan, Step, View
from .device import Call, Place
from .launcher import Launcher
from .session import Session

_REPEATS, _ROUNDS = 4, 3
_VERDICT = "library_wins.json"


def library_steps(plan: Plan, launcher: Launcher, session: Session, context: Context) -> set[int]:
    """The numbers of the steps on which PyTorch's kernel takes the place of ours."""
    verdicts: dict[str, bool] = {}

    def library_wins(step: Step) -> bool:
        if "symbol" not in step.attrs:
            if not session.device.shares_memory:
                raise UnsupportedError(
                    "on a GPU older than the RTX 30 its products need a PyTorch with CUDA"
                )
            return True
        if not session.library_kernels:
            return False
        layout = repr((step.attrs, [(view.shape, view.strides) for view in (*step.args, step.out)]))
        if layout not in verdicts:
            key = [session.device.context.name, torch.__version__, session.cuda_graphs, layout]
            try:
                folder = context.cached("races", key, functools.partial(race, step))
                verdicts[layout] = json.loads((folder / _VERDICT).read_bytes())
            except torch.OutOfMemoryError:  # That may pass, so it is not stored.
                verdicts[layout] = False
        return verdicts[layout]

    def race(step: Step, folder: Path) -> None:
        session.workspace.reserve(0, launcher.scratch_bytes)
        places = [noise(plan, view, session) for view in (*step.args, step.out)]
        ours = seconds(functools.partial(launcher.ours, step.attrs, places), session)
        try:
            wins = seconds(functools.partial(launcher.theirs, step.attrs, places), session) < ours
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # The library has no kernel for this.
            wins = False
        (folder / _VERDICT).write_text(json.dumps(wins), encoding="utf-8")

    steps = enumerate(plan.steps)
    return {number for number, step in steps if step.attrs.get("library") and library_wins(step)}


def noise(plan: Plan, view: View, session: Session) -> Place:
    dtype, device = torch_dtype(plan.buffers[view.buffer].dtype), session.device
    values = torch.empty(0, dtype=dtype, device=device.compute)
    place = Place(values, 0, dtype, view.shape, view.strides)
    values = values.new_empty(place.bytes // dtype.itemsize)
    values.normal_(std=0.1, generator=torch.Generator(device.compute))  # Not the user's stream.
    return replace(place, memory=device.adopt(values))


def seconds(call: Call, session: Session) -> float:
    """Timed as it will be run, which in a graph is without Python's overhead."""

    def repeat() -> None:
        for _ in range(_REPEATS):
            call()

    call()
    device, times = session.device, []
    run = device.record(repeat) if session.cuda_graphs else repeat
    for _ in range(_ROUNDS):
        device.synchronize()
        start = time.perf_counter()
        run()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
