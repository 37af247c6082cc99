"""What the tuner asks of a target. The search and the measuring know no more of one than this."""

from __future__ import annotations

import abc
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NotRequired, TypedDict

from accel.protocol import Workload

from ..records import Choice

if TYPE_CHECKING:  # A measuring process would import PyTorch for nothing.
    from ..compiler import TvmCompiler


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


class Platform(abc.ABC):
    """One target, as the tuner sees it."""

    device: ClassVar[str]  # TVM's name for the kind of device

    def __init__(self, compiler: TvmCompiler, workloads: Sequence[Workload]) -> None:
        assert compiler.hardware
        self.hardware, self._compiler, self._workloads = compiler.hardware, compiler, workloads
        # Threads that want the same file take turns.
        self._locks: dict[str, threading.Lock] = {}

    @abc.abstractmethod
    def trial(self, site: Any, choice: Choice | None, folder: Path) -> Trial:
        """Build a site into a folder that lasts as long as the job. Threads call this at once.

        An `AccelError` or `OSError` ends the job. Any other error fails only this candidate.
        """

    def compiled(self, launch: Any) -> Path:
        """A template's folder in the store, where later builds find it too."""
        return self._compiler.kernel(self._workloads[0].context, launch)

    def close(self) -> None:  # noqa: B027
        """End any processes that it has started."""
