"""What a first picture adds to a steady one, and the whole fp32 pipeline's peak memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch._inductor.utils import fresh_cache

from accel.store import Store
from benchmarks import peers
from benchmarks.measure import benchmark, compiled, median, peak_gib
from benchmarks.models import sd15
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
    warm = [dict(backend=None, name="warm store, new process", prepare=partial(compiled, plan))]

    run = partial(benchmark, plan, "startup", load=partial(sd15.picture, plan), repeats=1)
    with fresh_cache():
        first = yield from run("cold", rivals=cold, example=calls[0])
    later = yield from run("warm", rivals=warm, example=calls, labels=["first", second])
    for row in [*first.rows, *(row for row in later.rows if row.contender != "eager")]:
        name = row.case if row.case == second else row.contender
        seconds = (row.build_seconds or 0) + (row.warmup_seconds or 0)
        yield Figure(_TABLE, name, "first", seconds, "s")
        yield Figure(_TABLE, name, "steady", median(row), "s")
        yield Figure(_TABLE, name, "added", seconds - median(row), "s")
        yield Figure(_TABLE, name, "peak memory", peak_gib(row), "GiB")
        if row.compiled_calls:
            yield Figure(_TABLE, name, "builds", row.builds, "count")


def from_an_empty_store(plan: Plan, pipe: Any) -> None:
    Store(plan.store).prune(0)
    compiled(plan, pipe)
