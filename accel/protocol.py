"""What accel asks of a backend, and what it hands one.

A `Backend` is found through the `accel.backends` entry point. For each component it makes a
`Compiler`, which turns a captured `Graph` into files, and those files into an `Executable`.
Weights are never part of a build: they arrive with each call.
"""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

if TYPE_CHECKING:
    import torch

# A backend that is not `Mixed` takes "mixed" as "auto".
Precision = Literal["auto", "fp32", "mixed", "int8"]
Item = TypeVar("Item")
# A graph's name for a quantised weight ends so.
QUANTISED = "_quantised"

# Tracers set flags for the whole process, and PyTorch's patch `nn.Module`. Hold this to use one.
tracing = threading.RLock()
# For each pause of the collector that is under way, whether it was on before the first.
_pauses: list[bool] = []
_pausing = threading.Lock()


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause Python's collector. A graph's many nodes set off full passes, of half a second each."""
    with _pausing:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _pausing:
            if _pauses.pop() and not _pauses:
                gc.enable()


@dataclass(frozen=True)
class Availability:
    """Whether a backend can be used here and, if not, why and how to get it."""

    available: bool
    reason: str | None = None


class Packing(NamedTuple):
    """Bytes that a backend makes from weights. `recipe` names all else that they depend on."""

    recipe: str
    weights: Sequence[Weight]
    size: int
    make: Callable[[], memoryview]  # Its memory may be reused by the next `make`.
    is_first: bool  # Weights that have changed once may do so again, and are not worth storing.


class MappedBytes(NamedTuple):
    """Ask `is_unchanged` before and after each use. If it says no, do without `data`."""

    data: memoryview
    is_unchanged: Callable[[], bool]


@dataclass(frozen=True)
class Settings:
    """What the user asked for, and the device that the component is on."""

    target: str | Mapping[str, Any] | None
    device: torch.device
    precision: Precision
    options: Mapping[str, Any]
    tuning_dir: Path | None = None  # Never pruned, and may not exist yet.
    component: str = "model"  # Its name, such as "vae.decoder".
    # Each region of a component has a compiler. Their calls never overlap, and they all get this
    # same dict, through which they may share working memory.
    shared: dict[str, Any] = field(default_factory=dict, compare=False)
    # Maps packed weights from the work folder, storing them if they are new. It gives None for
    # those that the backend must keep in memory.
    stored: Callable[[Sequence[Packing]], Sequence[MappedBytes | None]] | None = field(
        default=None, compare=False
    )


@dataclass(frozen=True)
class Graph:
    """One call as a functional graph of ATen operators.

    The placeholders of `module` are the weights, in the order of `weights`, and then the call's
    tensor inputs. It returns a flat tuple of tensors. Each node has its fake value in
    `meta["val"]`. It draws no random numbers and has no subgraphs, and autocast's
    conversions are explicit. Its only side effect is in a language model's `kv_cache.attend`, which
    must be called once for each node, in the caller's thread.

    Its shapes are numbers, unless it is for a `Resizer` and has `symbols`.
    """

    module: torch.fx.GraphModule
    weights: tuple[str, ...]
    symbols: tuple[torch.SymInt, ...] = ()


class Affine(NamedTuple):
    """int8 values, and for each group within a row an fp32 scale and an offset to add after it."""

    values: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor


@dataclass(frozen=True)
class Encoded:
    """A quantised weight as it lies in memory, with a row for each output.

    `format` is a GGUF type such as "Q4_0", or a dtype such as "float8_e4m3fn". The `parts` of
    "int8" are the values, then the scales of blocks of them, and then any zero points.
    """

    format: str
    parts: tuple[torch.Tensor, ...]
    affine: Callable[[], Affine] | None = None  # If it has that form, with groups of `group`.
    group: int = 0


class Weight(Protocol):
    """A parameter, buffer or constant, with any LoRA folded in.

    A quantised one also has `encoded`, an `Encoded`, and `read` decodes it anew each time. For
    values that will be copied, `read_once`, if there is one, leaves no page of a file resident.
    One that stays in its file may say how large a row is there, as `row_bytes_in_file`.
    """

    @property
    def version(self) -> Hashable:
        """Equal versions mean equal values."""

    def read(self) -> torch.Tensor:
        """Return the values, in a wider dtype than the graph's if a LoRA is folded in.

        They may be on the CPU when the component is not. Never write to them or export them
        through DLPack. Keep no view of them for a later call: the user may replace the tensor with
        an equal one, and then write to the old one.
        """


class Context(Protocol):
    """The services that a build may use."""

    @property
    def exported(self) -> Path | None:
        """A file that this backend's `export` wrote. If there is one, it stands in for `graph`."""

    def graph(self) -> Graph:
        """Capture the call. This is slow, so a backend's `load` should do without it."""

    def cached(self, kind: str, key: object, make: Callable[[Path], None]) -> Path:
        """Return a verified store folder for a JSON-able key, filled by `make` if it is missing.

        Builds share parts, such as kernels, this way. A build copies what it needs from the
        folder, which may be pruned later. Several threads may ask at once.
        """

    def progress(self, items: Sequence[Item], description: str) -> Iterable[Item]:
        """Iterate over `items`, with a progress bar if that takes long."""


class Executable(Protocol):
    """A loaded build. It may be called from several threads.

    If it knows the memory that its next call will take, it may give that as `working_bytes`.
    """

    @property
    def kernels(self) -> frozenset[str]:
        """Names for the computations that it does, apart from their sizes.

        A build whose kernels have all passed the check on these weights is not checked again.
        """

    @property
    def library_share(self) -> float | None:
        """The fraction of FLOPs handed to PyTorch's kernels, for a backend with its own."""

    def __call__(
        self, weights: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Run the graph on inputs of any strides, and return tensors that the caller owns.

        `weights` is never changed in place, so the same object means the same values.
        """


class InexactError(Exception):
    """A `Movable` raises this when it cannot vouch for a call's `outputs`.

    `moves` maps the layers that are over its error bound, by their modules' names, to more exact
    forms. accel then has them moved, and calls again. With no `moves`, as when a value on the way
    was not finite, it compares the outputs with eager's.
    """

    def __init__(self, outputs: list[torch.Tensor], moves: Mapping[str, str]) -> None:
        super().__init__(f"over the error bound: {', '.join(moves) or 'a value is not finite'}")
        self.outputs, self.moves = outputs, moves


class Movable(Executable, Protocol):
    """An `Executable` that bounds its own error on every call. A backend need not have one."""

    def move(self, context: Context, forms: Mapping[str, str]) -> None:
        """From now on compute these layers in these forms, and the others as they were built.

        `forms` has what `InexactError` has asked for on this checkpoint, in any build or process.
        It comes before each call, so it must be quick if nothing changes.
        """


@dataclass(frozen=True)
class LossyLayer:
    """A product in a faster and coarser form than usual. `moves` gives it the usual one."""

    moves: Mapping[str, str]
    saving: int  # The time that it saves, in any unit that the others share.

    @functools.cached_property
    def name(self) -> str:
        return min(self.moves)


# A layer's rounding error: relative to its result, and in any unit of that layer's own.
Noise = tuple[float, float]


class Mixed(Movable, Protocol):
    """A `Movable` with lossy layers. accel moves as many as it takes to pass the check."""

    @property
    def lossy(self) -> Sequence[LossyLayer]:
        """Those that have not moved."""

    @property
    def noises(self) -> Sequence[Noise]:
        """What each added to its own result in the last call, or zeros."""


@dataclass(frozen=True)
class KernelNote:
    """What `torch.profiler`, and so `accel.profile`, learns of a kernel that is not PyTorch's.

    An `Executable` need not use this. If it does, it runs each kernel within its `mark` while
    `torch.autograd._profiler_enabled()`.
    """

    name: str
    shapes: str = ""
    flops: int = 0  # By the operator's definition.
    executed_flops: int = 0  # If the algorithm needs fewer, as Winograd's does.
    arithmetic: str = ""  # Such as "fp32" or "int16".
    schedule: str = ""
    weights: str = ""  # The names of those that tell its module, with a line break between two.

    def mark(self) -> AbstractContextManager[None]:
        """It can be entered again and again, by one thread at a time."""
        from torch._C._profiler import _RecordFunctionFast

        facts = {key: value for key, value in vars(self).items() if value and key != "name"}
        # `record_function` takes ten times as long, which would swamp a small kernel.
        return _RecordFunctionFast(self.name, (), {"kernel": True, **facts})


class Compiler(Protocol):
    """Builds one component under one `Settings`, and owns what its builds share in memory.

    One whose options ask for lossy arithmetic by name also has a `tolerance`, a relative error. The
    check then allows that much, and never replaces its builds by fp32 ones. Only one that has
    `takes_quantised` is given quantised weights, whose decoded copies might not fit in memory.
    One that `keeps_within_memory` does without copies of the weights where there is no room.
    """

    @property
    def key(self) -> object:
        """All that builds depend on besides the call: target, options and versions, as JSON."""

    @property
    def missing_hardware(self) -> str | None:
        """What this machine lacks to run the builds, or None if it can run them."""

    def build(self, context: Context, folder: Path) -> None:
        """Write a build into an empty folder, or raise `UnsupportedError`."""

    def load(self, context: Context, folder: Path) -> Executable:
        """Load what `build` wrote, perhaps in another process or on another machine."""


class OpenBuild(Protocol):
    def at(self, context: Context, sizes: Mapping[str, int]) -> Executable | None:
        """For these values of the graph's symbols, by name. None if it has assumed otherwise."""


@runtime_checkable
class Resizer(Protocol):
    """A `Compiler` that can make one build for all sizes. `accel.sizes` helps to store them."""

    def build_open(self, graph: Graph, folder: Path) -> None:
        """If this raises, each size gets a build of its own."""

    def load_open(self, folder: Path) -> OpenBuild: ...


@runtime_checkable
class Exporter(Protocol):
    """A `Compiler` that can write a call in a form that it builds and tunes for any target."""

    def export(self, context: Context, file: Path) -> None: ...


@dataclass(frozen=True)
class Budget:
    """The limits of a tuning job, and where it measures. Earlier runs' trials count."""

    trials: int
    trials_per_task: int
    trials_per_round: int
    seconds: float | None
    tracker: str | None


@dataclass(frozen=True)
class Workload:
    """One shape of call of one component, and how often the example makes it."""

    name: str
    context: Context
    calls: int
    # The layers that tuning has moved out of their lossy forms, and a sentence for the summary.
    moved: Mapping[str, str] = field(default_factory=dict)
    finding: str = ""


@runtime_checkable
class Tuner(Protocol):
    """A `Compiler` that can search for faster kernels, and keep them in `Settings.tuning_dir`."""

    def tune(self, workloads: Sequence[Workload], budget: Budget) -> object:
        """Return a summary that prints as a table. Compilers made afterwards use the records."""


class Backend(Protocol):
    """What an entry point names. Importing and creating it must be quick and never fail."""

    def availability(self) -> Availability:
        """Say whether the backend's dependencies are installed, without importing them."""

    def rank(self, device: torch.device) -> int | None:
        """How `backend="auto"` rates it on a device: the highest wins, and None never does."""

    def compiler(self, settings: Settings) -> Compiler:
        """Raise `AccelError` for a target, precision or option that the backend does not know."""
