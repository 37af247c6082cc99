"""What a first picture adds to a steady one, and the whole fp32 pipeline's peak memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch._inductor.utils import fresh_cache

from accel.store import Store
from accel.store.manifest import MAPPED
from benchmarks import peers
from benchmarks.measure import benchmark, compiled, median, peak_gib
from benchmarks.models import Workload, sd15
from benchmarks.peers import inductor, openvino
from benchmarks.plan import Plan
from benchmarks.summary import Figure

_TABLE = f"First picture ({sd15.FEW_STEPS} steps)"


def measure(plan: Plan) -> Iterator[Figure]:
    """accel is set up as the peers are, so that it too builds within the first picture."""
    # 520x776 after 512x512: its latents have odd sides, which no tile divides.
    sizes = [plan.size, (plan.size[0] + 8, plan.size[1] // 16 * 24 + 8)]
    calls, second = [*map(sd15.picture_call, sizes)], "then at {}x{}".format(*sizes[1])
    cold = [dict(backend=None, name="empty store", prepare=partial(from_an_empty_store, plan))]
    if "openvino" in plan.contenders:
        cold.append(openvino.contender(openvino.PRECISIONS[0]))
    if "inductor" in plan.contenders:
        cold.append(peers.contender("inductor", inductor.frozen))

    def run(name: str, in_memory: bool = True, **more: Any) -> Any:
        load = partial(_pipeline, plan, in_memory)
        return benchmark(plan, "startup", name, load, repeats=1, **more)

    def warm(name: str) -> list[dict[str, Any]]:
        return [dict(backend=None, name=name, prepare=partial(compiled, plan))]

    with fresh_cache():
        first = yield from run("cold", rivals=cold, example=calls[0])
    rivals = warm("warm store, new process")
    later = yield from run("warm", rivals=rivals, example=calls, labels=["first", second])
    rivals = warm("warm store, files read from disk")
    uncached = yield from run("from disk", in_memory=False, rivals=rivals, example=calls[0])
    warm_rows = (row for row in (*later.rows, *uncached.rows) if row.contender != "eager")
    for row in [*first.rows, *warm_rows]:
        name = row.case if row.case == second else row.contender
        seconds = (row.build_seconds or 0) + (row.warmup_seconds or 0)
        yield Figure(_TABLE, name, "first", seconds, "s")
        yield Figure(_TABLE, name, "steady", median(row), "s")
        yield Figure(_TABLE, name, "added", seconds - median(row), "s")
        yield Figure(_TABLE, name, "peak memory", peak_gib(row), "GiB")
        if row.compiled_calls:
            yield Figure(_TABLE, name, "builds", row.builds, "count")


def _pipeline(plan: Plan, in_memory: bool) -> Workload:
    """With the checkpoint and the packed weights in the system's file cache, or out of it."""
    workload = sd15.picture(plan)
    checkpoint = (plan.model_dir / "pipeline").rglob("*.safetensors")
    for path in (*checkpoint, *plan.store.rglob(MAPPED)):
        with path.open("rb", buffering=0) as file:
            if in_memory:
                while file.read(2**22):
                    pass
            else:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return workload


def from_an_empty_store(plan: Plan, pipe: Any) -> None:
    Store(plan.store).prune(0)
    compiled(plan, pipe)
