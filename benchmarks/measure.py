"""Time, memory and error, and the references that error is taken against."""

from __future__ import annotations

from collections.abc import Callable

import torch

from accel.dispatch import check
from accel.support.timing import peak_bytes, timed
from accel.tools import files
from benchmarks.plan import Plan


def best_seconds(call: Callable[[], object], repeats: int) -> float:
    """Return the best of `repeats` calls. Short calls are noisy, so they get up to 20."""
    times: list[float] = []
    while len(times) < repeats or (len(times) < 20 and sum(times) < 1.5):
        times.append(timed(call)[1])
    return min(times)


def peak_gib() -> float:
    """Return the most memory that this process has had resident, mapped weights included."""
    return peak_bytes() / 2**30


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    return check.relative_error([result], [reference])


def remembered(plan: Plan, name: str, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Return an eager result that is slow to compute, from the work folder if it is there."""
    path = plan.model_dir / "references" / f"{plan.size[0]}x{plan.size[1]}" / f"{name}.pt"
    if not path.exists():
        result = compute().contiguous()
        with files.replacing(path, files.none_is_ours, overwrite=False) as partial:
            torch.save(result, partial)
    return torch.load(path, weights_only=True)
