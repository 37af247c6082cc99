"""Meta-schedule's traces as plain JSON, and back."""

from __future__ import annotations

import json
from typing import Any

import tvm
from tvm.s_tir import Schedule, Trace

from .interface import GENERATED, Choice


def to_choice(schedule: Schedule) -> Choice:
    trace = json.dumps(schedule.trace.as_json(), default=lambda number: number.value)
    return {"kernel": GENERATED, "tvm": tvm.__version__, "trace": json.loads(trace)}


def replay(anchor: tvm.tirx.PrimFunc, trace: Any) -> Schedule:
    schedule = Schedule(tvm.IRModule({"main": anchor}))
    Trace.apply_json_to_schedule(trace, schedule)
    return schedule
