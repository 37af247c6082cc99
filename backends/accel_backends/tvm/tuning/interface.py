"""What the tuner asks of a target. Nothing else in this package knows one target from another."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NotRequired, Protocol, TypedDict

import tvm

from accel.protocol import Context

# A template's name and parameters, as in {"kernel": "gemm", "block": 96, "strip": 128}, or a
# schedule from TVM's generated space: {"kernel": "generated", "tvm": version, "trace": [...]}.
Choice = Mapping[str, Any]
GENERATED = "generated"


def canonical(value: object) -> str:
    """Equal for equal JSON values."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Task:
    """An anchor: the product in a fused operator, without the pointwise work around it.

    Records are filed under this, so the names in `shape` must keep their meaning for good.
    """

    operator: str
    shape: str  # a JSON object

    @classmethod
    def of(cls, operator: str, shape: Mapping[str, Any]) -> Task:
        return cls(operator, canonical(shape))


class Site(Protocol):
    """A fused operator in a graph. Sites are hashable, and equal if they run the same kernels."""

    @property
    def task(self) -> Task: ...

    @property
    def label(self) -> str:
        """The task in a few words."""

    @property
    def flops(self) -> int: ...

    @property
    def tolerance(self) -> float:
        """How far, in relative L2, a candidate's result may be from the default kernel's."""

    def space(self) -> Sequence[Choice]:
        """The templates' candidates, with each template's likeliest one first."""

    def accepts(self, choice: Choice) -> bool:
        """Whether a template can safely be built with these parameters, which come from a file."""

    def anchor(self) -> tvm.tirx.PrimFunc | None:
        """The task as unscheduled TensorIR, if a schedule of it can stand in for the templates."""


# How a pass learns which kernel a site gets. None means the default.
Choose = Callable[[Site], Choice | None]


class Noise(TypedDict):
    """Normal values that are drawn in `shape`, and then have their axes permuted."""

    seed: int
    scale: float
    shape: Sequence[int]
    axes: NotRequired[Sequence[int]]


class Tensor(TypedDict):
    """Without `noise` or `values`, it starts as NaN."""

    shape: Sequence[int]
    dtype: str
    noise: NotRequired[Noise]
    values: NotRequired[Sequence[int]]
    per_thread: NotRequired[bool]  # its first axis is multiplied by the machine's threads
    cold: NotRequired[bool]  # evicted from a CPU's caches before each run, as weights are in use


class Call(TypedDict):
    """An argument is {"tensor": position}, "threads" or a number."""

    symbol: str
    args: Sequence[Mapping[str, int] | Literal["threads"] | float]


class Trial(TypedDict):
    """A site's kernels, in a form that TVM's runtime can run with no other code of ours."""

    library: str
    tensors: Sequence[Tensor]
    setup: Sequence[Call]  # run once and not timed, such as the packing of weights
    calls: Sequence[Call]  # made through "timed_<symbol>", which returns its seconds
    result: int


class Machine(TypedDict):
    """What measures. `model` is LLVM's name for a processor, or a GPU's "sm_86"."""

    address: str
    model: str
    threads: int


class Platform(Protocol):
    """One target, as the tuner sees it."""

    @property
    def name(self) -> str:
        """Names the target's folder of records, and so must never change."""

    @property
    def device(self) -> str:
        """TVM's name for the kind of device: "cpu" or "cuda"."""

    @property
    def target(self) -> tvm.target.Target: ...

    def sites(self, context: Context, /) -> Sequence[Site]:
        """Run the passes of a build, and return a site for each use of an operator."""

    def trial(self, site: Any, choice: Choice | None, folder: Path) -> Trial:
        """Build a site into a folder that lasts as long as the job. Threads call this at once.

        An `AccelError` or `OSError` ends the job. Any other error fails only this candidate.
        """

    def refusal(self, machine: Machine) -> str | None:
        """Why this machine's timings would not hold for the target, and what to do about it."""
