"""Meta-schedule's traces as plain JSON, and back."""

from __future__ import annotations

import json
from typing import Any

import tvm
from tvm.s_tir import Schedule, Trace


def to_json(schedule: Schedule) -> Any:
    return json.loads(json.dumps(schedule.trace.as_json(), default=lambda number: number.value))


def replay(anchor: tvm.tirx.PrimFunc, trace: Any) -> Schedule:
    schedule = Schedule(tvm.IRModule({"main": anchor}))
    Trace.apply_json_to_schedule(trace, schedule)
    return schedule
