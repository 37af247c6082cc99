"""Comparing a build with eager fp32, and remembering the verdict."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from accel.capture.rounding import HALVES, Widening
from accel.jobs import Job, without_autocast_or_gradients
from accel.protocol import Compiler, Executable, Precision
from accel.recent import Recent
from accel.timing import timed

# Relative L2 error of the worst result. "auto" is about what eager bf16 has on a UNet.
TOLERANCES: dict[Precision, float] = {"auto": 1e-2, "fp32": 1e-4, "int8": 1e-1}
# A model in a 16-bit dtype is allowed this many of that dtype's epsilons more.
ROUNDING_ALLOWANCE = 8
# Comparing takes many times the memory of what is compared, so it goes a piece at a time.
_PIECE = 2**20


def tolerance(job: Job, precision: Precision, compiler: Compiler | None = None) -> float:
    rounding = max((torch.finfo(dtype).eps for dtype in job.halves), default=0.0)
    asked = getattr(compiler, "tolerance", None) or 0.0
    return max(TOLERANCES[precision], asked) + ROUNDING_ALLOWANCE * rounding


@contextlib.contextmanager
def in_fp32(device: torch.device, halves: Collection[torch.dtype] = HALVES) -> Iterator[None]:
    """Make eager code compute in fp32, widening 16-bit tensors an operator at a time."""
    widening = Widening(halves) if halves else contextlib.nullcontext()
    with without_autocast_or_gradients(), _without_tf32(device), widening:
        yield


def reference(job: Job) -> list[torch.Tensor]:
    with in_fp32(job.device, job.halves):
        return job.run_eagerly()


class Expected:
    """A job's reference, which is computed only if it is needed, and only once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tensors: list[torch.Tensor] | None = None
        self.seconds: float | None = None

    def tensors(self) -> list[torch.Tensor]:
        if self._tensors is None:
            self._tensors, self.seconds = timed(lambda: reference(self._job), self._job.device)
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


def _error(result: torch.Tensor, expected: torch.Tensor) -> float:
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(result, expected) else math.inf
    wide = torch.promote_types(expected.dtype, torch.float64)
    difference = size = 0.0
    for ours, theirs in zip(*(x.flatten().split(_PIECE) for x in (result, expected)), strict=True):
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


@dataclass
class Verdict:
    """What the checks found for one checkpoint, Python state and form of call, at any size."""

    key: object
    allowed: float
    error: float | None = None  # The worst so far.
    checked: set[frozenset[str]] = field(default_factory=set)
    has_infinities: bool = False  # Whether eager gives them too, as for masked logits.

    @property
    def failed(self) -> bool:
        return self.error is not None and self.error > self.allowed

    def looks_sound(self, outputs: Sequence[torch.Tensor]) -> bool:
        if self.has_infinities:
            return not any(tensor.isnan().any() for tensor in outputs)
        return is_finite(outputs)

    def covers(self, job: Job, executable: Executable) -> bool:
        """Whether all of a build's kernels have been checked, by this process or another."""
        kernels = executable.kernels
        if kernels not in self.checked:
            if (error := job.store.recall("checks", [self.key, sorted(kernels)])) is not None:
                self._note(kernels, error)
            elif self.error is not None and kernels <= frozenset().union(*self.checked):
                self.add(job, executable, self.error)
        return kernels in self.checked

    def add(self, job: Job, executable: Executable, error: float) -> None:
        self._note(executable.kernels, error)
        key = [self.key, sorted(executable.kernels)]
        with contextlib.suppress(OSError):  # Then the next process checks again.
            job.store.remember("checks", key, lambda: error, job.description)

    def _note(self, kernels: frozenset[str], error: float) -> None:
        self.checked.add(kernels)
        self.error = max(error, self.error or 0.0)


class Verdicts:
    def __init__(self, backend: str, precision: Precision) -> None:
        self._backend, self._precision = backend, precision
        self._verdicts: Recent[Verdict] = Recent(64)

    def of(self, job: Job, compiler: Compiler) -> Verdict:
        subject = job.subject
        return self._verdicts.fetch((subject, compiler), self._new, job, compiler, subject)

    def _new(self, job: Job, compiler: Compiler, subject: object) -> Verdict:
        key = [self._backend, compiler.key, repr(subject)]
        return Verdict(key, tolerance(job, self._precision, compiler))
