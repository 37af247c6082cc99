"""Run the builds beside this file on the GPU, against eager PyTorch. Exits with 1 if one is off."""

from __future__ import annotations

import argparse
import functools
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accel_backends.tvm.cuda.runtime import driver
from accel_backends.tvm.cuda.runtime.bare_device import BareDevice
from accel_backends.tvm.cuda.runtime.program import CudaProgram
from accel_backends.tvm.cuda.runtime.session import Session
from accel_backends.tvm.cuda.runtime.torch_device import TorchDevice
from accel_backends.tvm.runtime.plan import PLAN, Plan

BUILDS, CALL = "builds", "call.pt"
# Relative L2 against eager fp32, as accel allows for precision="auto".
TOLERANCE = 1e-2
Run = Callable[[], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class _Weight:
    tensor: torch.Tensor
    version: int = 0

    def read(self) -> torch.Tensor:
        return self.tensor


def _made(stored: Any, seed: int, is_weight: bool) -> torch.Tensor:
    if isinstance(stored, torch.Tensor):
        return stored
    shape, dtype = stored
    # The spread that PyTorch gives a new layer.
    spread = (3 * math.prod(shape[1:])) ** -0.5 if is_weight else 1.0
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * spread).to(dtype)


def _eager(code: str, device: torch.device) -> Callable[..., Any]:
    names: dict[str, Any] = {"torch": torch, "inf": math.inf, "device": lambda **_: device}
    exec(code, names)
    return functools.partial(names["forward"], None)


def _seconds(run: Run, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()[0].flatten()[:1].cpu()
        times.append(time.perf_counter() - start)
    return min(times)


def _error(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    pairs = ((a.cpu().double(), b.cpu().double()) for a, b in zip(results, expected, strict=True))
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())


def check(folder: Path, repeats: int, compile_too: bool) -> Iterator[tuple[str, float, float]]:
    """Yield each contender's name, error and seconds. One that fails gets NaN."""
    cpu = torch.device("cpu")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else cpu
    call, plan = torch.load(folder / CALL, weights_only=True), Plan.load(folder / PLAN)
    weights = {
        name: _Weight(_made(stored, seed, True).to(device))
        for seed, (name, stored) in enumerate(call["weights"].items())
    }
    inputs = [_made(x, 2**20 + i, False).to(device) for i, x in enumerate(call["inputs"])]
    arguments = [*(weight.tensor for weight in weights.values()), *inputs]
    exact = _eager(call["code"].replace("torch.float16", "torch.float32"), device)
    expected = exact(*(x.float() if x.is_floating_point() else x for x in arguments))

    def ours(session: Session) -> Run:
        given = [x.to(session.home) for x in inputs]
        return functools.partial(CudaProgram(plan, folder, session), weights, given)

    def theirs(convert: Callable[..., Any]) -> Run:
        return functools.partial(convert(_eager(call["code"], device)), *arguments)

    contenders = {"accel, from the CPU": lambda: ours(Session(BareDevice(0), cpu))}
    if device != cpu:
        contenders |= {
            "accel, own kernels only": lambda: ours(
                Session(TorchDevice(0), device, library_kernels=False)
            ),
            "accel": lambda: ours(Session(TorchDevice(0), device)),
            "eager": lambda: theirs(lambda function: function),
        }
    if device != cpu and compile_too:
        contenders["torch.compile"] = lambda: theirs(torch.compile(mode="max-autotune"))
    for name, make in contenders.items():
        try:
            run = make()
            # The second call launches the graphs that the first has recorded.
            errors = torch.tensor([_error(run(), expected) for _ in range(2)])
            yield name, float(errors.max()), _seconds(run, repeats)
        except Exception:
            traceback.print_exc()
            yield name, math.nan, math.nan


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too (minutes)")
    args, failed = parser.parse_args(), False
    try:
        print(f"Compute capability {driver.capability(0) / 10}, PyTorch {torch.__version__}")
    except driver.DriverError as error:
        sys.exit(f"This needs an NVIDIA GPU: {error}.")
    torch.backends.cudnn.allow_tf32 = False
    for folder in sorted((Path(__file__).parent / BUILDS).iterdir()):
        for name, off, seconds in check(folder, max(args.repeats, 1), args.compile):
            verdict = "" if off <= TOLERANCE else "FAILED"
            failed |= bool(verdict) and name.startswith("accel")
            print(
                f"{folder.name:16} {name:24} {1e3 * seconds:9.2f} ms  {off:.1e} {verdict}",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
