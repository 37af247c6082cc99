"""Comparing a build with eager fp32, and remembering the verdict."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypedDict

import torch

from accel.capture.rounding import HALF_DTYPES, Widening
from accel.dispatch import admission, selection
from accel.dispatch.contexts import CallContext, without_autocast_or_gradients
from accel.dispatch.input_statistics import InputStatistics, reaches
from accel.dispatch.lean_operators import LeanOperators
from accel.dispatch.spilling import Spilling
from accel.guard.mapped import reading_from_files
from accel.protocol import Compiler, Executable, Noise, Precision
from accel.store.journal import Journal
from accel.support.lru import LruCache
from accel.support.timing import timed

# Relative L2 error of the worst result. "auto" is about what eager bf16 has on a UNet.
TOLERANCES: dict[Precision, float] = {"auto": 1e-2, "mixed": 1e-2, "fp32": 1e-4, "int8": 1e-1}
# A model in a 16-bit dtype is allowed this many of that dtype's epsilons more.
ROUNDING_ALLOWANCE = 8
# The errors of regions add up, so each may have only this share of the limit.
REGION_SHARE = 0.4
# Where eager's result is a whole number, a region's must be equal. This share of all its results
# may differ, since a value near 0 can fall on either side of a ReLU.
_MOST_MISSED, _LARGEST_WHOLE = 1 / 32, 2**16
# A region's error is scaled by its results' norm over their spread, up to this factor.
_MOST_MAGNIFIED = 64
# Comparing takes many times the memory of what is compared, so it goes a chunk at a time.
_CHUNK = 2**20
# A check that passes vouches for inputs whose `Traits` exceed its own by this many doublings.
_LEAST_HARDER, _MOST_HARDER = 1.0, 2.0


def tolerance(
    context: CallContext, precision: Precision, compiler: Compiler | None = None
) -> float:
    rounding = max((torch.finfo(dtype).eps for dtype in context.half_dtypes), default=0.0)
    asked = getattr(compiler, "tolerance", None) or 0.0
    return max(TOLERANCES[precision], asked) + ROUNDING_ALLOWANCE * rounding


@contextlib.contextmanager
def in_fp32(
    device: torch.device, half_dtypes: Collection[torch.dtype] = HALF_DTYPES
) -> Iterator[None]:
    """Make eager code compute in fp32, widening 16-bit tensors an operator at a time."""
    widening = Widening(half_dtypes) if half_dtypes else contextlib.nullcontext()
    with without_autocast_or_gradients(), _without_tf32(device), widening:
        yield


def reference(context: CallContext) -> list[torch.Tensor]:
    from_files = reading_from_files(context.state.snapshot.weights)
    reserve = admission.spilling_reserve(context)
    spilling = Spilling(context.store.cache_dir, reserve) if reserve else contextlib.nullcontext()
    with LeanOperators(), from_files, in_fp32(context.device, context.half_dtypes), spilling:
        return context.run_eagerly()


class Expected:
    """A call's reference, which is computed only if it is needed, and only once."""

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._tensors: list[torch.Tensor] | None = None
        self.seconds: float | None = None

    def tensors(self) -> list[torch.Tensor]:
        if self._tensors is None:
            context = self._context
            self._tensors, self.seconds = timed(lambda: reference(context), context.device)
        return self._tensors


def is_finite(tensors: Sequence[torch.Tensor]) -> bool:
    for tensor in filter(torch.Tensor.is_floating_point, tensors):
        # A sum is much quicker than `isfinite`, and overflows only where that is worth asking.
        total = tensor.sum(dtype=torch.float32) if tensor.itemsize < 4 else tensor.sum()
        if not (math.isfinite(total.item()) or tensor.isfinite().all()):
            return False
    return True


def is_blank(tensors: Sequence[torch.Tensor]) -> bool:
    return not any(tensor.isfinite().logical_and(tensor).any() for tensor in tensors)


def relative_error(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The worst result's. Infinities and NaNs must be in the same places, and integers equal."""
    if [result.shape for result in results] != [tensor.shape for tensor in expected]:
        return math.inf
    return max(map(_error, results, expected))


def region_error(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """A stricter error, since the code after a region may subtract a mean or test for equality."""
    worst = 0.0
    for result, wanted in zip(results, expected, strict=True):
        error = relative_error([result], [wanted])
        if 0 < error < math.inf and wanted.is_floating_point():
            step = 1 + wanted.numel() // _CHUNK
            ours, theirs = (
                x.flatten()[::step].float().nan_to_num(0, 0, 0) for x in (result, wanted)
            )
            whole = (theirs == theirs.round()) & (theirs.abs() < _LARGEST_WHOLE)
            if (ours != theirs)[whole].sum() > _MOST_MISSED * len(theirs):
                return math.inf
            size, spread = theirs.double().norm(), (theirs - theirs.mean()).double().norm()
            error *= min((size / spread).nan_to_num(1.0).item(), _MOST_MAGNIFIED)
        worst = max(worst, error)
    return worst


def limit(allowed: float, is_region: bool) -> tuple[float, Callable[..., float]]:
    """A component's or a region's limit, and the error that is held to it."""
    return (allowed * REGION_SHARE, region_error) if is_region else (allowed, relative_error)


def _error(result: torch.Tensor, expected: torch.Tensor) -> float:
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(result, expected) else math.inf
    wide = torch.promote_types(expected.dtype, torch.float64)
    difference = size = 0.0
    for ours, theirs in zip(*(x.flatten().split(_CHUNK) for x in (result, expected)), strict=True):
        rounded = theirs.to(ours.dtype)
        finite = rounded.isfinite()
        if not torch.allclose(ours[~finite], rounded[~finite], equal_nan=True):
            return math.inf
        ours, theirs = ours[finite].to(wide), theirs[finite].to(wide)
        difference = math.hypot(difference, (ours - theirs).norm())
        size = math.hypot(size, theirs.norm())
    if difference == 0:
        return 0.0
    return difference / size if size and math.isfinite(difference) else math.inf


@contextlib.contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """cuDNN rounds fp32 to 10 bits by default, which is far more than an fp32 build may differ."""
    cudnn, before = torch.backends.cudnn, {}
    # torch 2.8 has only the older switch, which later ones refuse to mix with the newer.
    convolutions = getattr(cudnn, "conv", cudnn)
    name, exact = ("allow_tf32", False) if convolutions is cudnn else ("fp32_precision", "ieee")
    if device.type == "cuda":
        before = {each: getattr(each, name) for each in (convolutions, torch.backends.cuda.matmul)}
    try:
        for each in before:
            setattr(each, name, exact)
        yield
    finally:
        for each, earlier in before.items():
            setattr(each, name, earlier)


class Finding(TypedDict):
    """One comparison with eager."""

    kernels: list[str]
    inputs: InputStatistics
    error: float
    noises: dict[str, Noise]  # Of its lossy layers.


class Verdict:
    """What the checks found for one checkpoint, Python state and form of call, at any size.

    A check that passes vouches for its kernels, and for inputs like its own. One that fails
    condemns inputs like its own, and harder ones.
    """

    def __init__(self, journal: Journal, allowed: float, is_region: bool = False) -> None:
        self.allowed, self.measure = limit(allowed, is_region)
        self.error: float | None = None  # The worst that has passed.
        self._journal, self._entries_read = journal, 0
        # For each check that has passed, a test of whether it vouches for given inputs.
        self._passes: list[Callable[[InputStatistics], bool]] = []
        self._passed: list[Finding] = []
        self._with_infinities: list[InputStatistics] = []
        self._failures: list[Finding] = []
        self._kernels: set[str] = set()
        self._covered: set[frozenset[str]] = set()
        self._read_journal()

    @property
    def only_failed(self) -> bool:
        return bool(self._failures) and not self._passes

    def expect_infinities(self, inputs: InputStatistics) -> None:
        """Eager gives them too, as for masked logits. For unlike inputs they may be overflows."""
        if not self._expects_infinities(inputs):
            self._with_infinities.append(inputs)

    def looks_sound(self, outputs: Sequence[torch.Tensor], inputs: InputStatistics) -> bool:
        if self._with_infinities and self._expects_infinities(inputs):
            return not any(tensor.isnan().any() for tensor in outputs)
        return is_finite(outputs)

    def failure_for(self, inputs: InputStatistics) -> float | None:
        """The error of a check that condemns these inputs, if there is one."""
        for failure in self._failures:
            # A pass overrides a failure, unless it also vouches for the inputs that failed.
            if reaches(inputs, failure["inputs"], _MOST_HARDER) and not any(
                vouches(inputs) and not vouches(failure["inputs"]) for vouches in self._passes
            ):
                return failure["error"]
        return None

    def covers(self, executable: Executable, inputs: InputStatistics) -> bool:
        """Whether checks, by this process or another, vouch for these kernels and inputs."""
        if not self._covers(executable, inputs):
            self._journal.catch_up()
            self._read_journal()
            return self._covers(executable, inputs)
        return True

    def covers_noises(
        self, inputs: InputStatistics, noises: Mapping[str, Noise], allowed: float
    ) -> bool:
        """Whether a check on like inputs would still pass with its lossy layers this noisy."""
        most = allowed * selection.VOUCHED
        return not noises or any(
            passed["error"] * selection.growth(passed["noises"], noises) <= most and vouches(inputs)
            for passed, vouches in zip(self._passed[::-1], self._passes[::-1], strict=True)
        )

    def add(
        self, context: CallContext, executable: Executable, inputs: InputStatistics, error: float
    ) -> None:
        kernels = sorted(executable.kernels - self._kernels)
        noises = selection.noises_of(executable)
        self._journal.append(
            Finding(kernels=kernels, inputs=inputs, error=error, noises=noises), context.description
        )
        self._read_journal()

    def knows(self, executable: Executable) -> bool:
        """Whether all its kernels have passed a check, on any inputs."""
        kernels = executable.kernels
        if kernels not in self._covered and kernels <= self._kernels:
            self._covered.add(kernels)
        return kernels in self._covered

    def _expects_infinities(self, inputs: InputStatistics) -> bool:
        return any(reaches(known, inputs, _MOST_HARDER) for known in self._with_infinities)

    def _covers(self, executable: Executable, inputs: InputStatistics) -> bool:
        return self.knows(executable) and any(vouches(inputs) for vouches in self._passes)

    def _vouching(self, passed: Finding) -> Callable[[InputStatistics], bool]:
        """The error grows with the inputs' hardness, so a narrow pass covers fewer of them."""
        spare = math.log2(self.allowed / passed["error"]) if passed["error"] else _MOST_HARDER
        harder_by = min(max(spare, _LEAST_HARDER), _MOST_HARDER)
        return lambda inputs: reaches(passed["inputs"], inputs, harder_by)

    def _read_journal(self) -> None:
        for finding in self._journal.entries[self._entries_read :]:
            if finding["error"] > self.allowed:
                self._failures.append(finding)
            else:
                self._passes.append(self._vouching(finding))
                self._passed.append(finding)
                self._kernels.update(finding["kernels"])
                self.error = max(finding["error"], self.error or 0.0)
        self._entries_read = len(self._journal.entries)


class Verdicts:
    def __init__(self, backend: str, precision: Precision, is_region: bool) -> None:
        self._backend, self._precision, self._is_region = backend, precision, is_region
        self._verdicts: LruCache[Verdict] = LruCache(64)

    def of(self, context: CallContext, compiler: Compiler) -> Verdict:
        subject = context.subject
        return self._verdicts.fetch((subject, compiler), self._new, context, compiler, subject)

    def _new(self, context: CallContext, compiler: Compiler, subject: object) -> Verdict:
        key = [self._backend, compiler.key, repr(subject), self._is_region]
        journal = Journal(context.store, key)
        return Verdict(journal, tolerance(context, self._precision, compiler), self._is_region)
