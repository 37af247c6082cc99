"""The inductor and ipex backends beside the same libraries set up by hand, taking turns."""

from __future__ import annotations

import functools
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import accel
from accel.machine import has_bf16
from accel.support.timing import timed
from benchmarks import models, other_models
from benchmarks.figures import Figure, or_failure
from benchmarks.measure import relative_error
from benchmarks.plan import Plan
from benchmarks.workloads import noise

TABLE = "Beside the library by hand"
_SECONDS, _MOST_ROUNDS = 4, 60
Workload = tuple[nn.Module, tuple[torch.Tensor, ...]]
Run = Callable[..., Any]


def measure(plan: Plan) -> Iterator[Figure]:
    """IPEX needs its own torch, so its environment measures it alone."""
    backend = "ipex" if accel.backends()["ipex"].available else "inductor"
    for name, workload in ({"Toy ResNet": _resnet} if plan.tiny else WORKLOADS).items():
        yield from or_failure(name, compare(plan, backend, name, functools.partial(workload, plan)))


def compare(plan: Plan, backend: str, name: str, make: Callable[[], Workload]) -> Iterator[Figure]:
    plain, inputs = make()
    expected = _tensor(plain(*inputs))
    ours = accel.compile(make()[0], backend, work_dir=plan.work_dir / "by-hand", strict=True)
    runs: dict[str, Run] = {"eager": plain, f"accel {backend}": ours}
    runs |= {label: prepare(make()[0], inputs) for label, prepare in _BY_HAND[backend].items()}
    for label, run in runs.items():
        result, seconds = timed(functools.partial(run, *inputs))
        error = relative_error(_tensor(result).float(), expected)
        yield Figure(TABLE, f"{name}, {label}", "first call", seconds, "s")
        yield Figure(TABLE, f"{name}, {label}", "error", error, "relative L2")
    times: dict[str, list[float]] = {label: [] for label in runs}
    order = random.Random(0)
    for turn in range(_MOST_ROUNDS):
        if turn >= plan.repeats and sum(times["eager"]) > _SECONDS:
            break
        # A call pays for the state that the one before it leaves the caches and the heap in.
        for label in order.sample(list(runs), len(runs)):
            times[label].append(timed(functools.partial(runs[label], *inputs))[1])
    for label, each in times.items():
        yield Figure(TABLE, f"{name}, {label}", "median", statistics.median(each), "s")


def _tensor(result: Any) -> torch.Tensor:
    return result if torch.is_tensor(result) else next(iter(result.values()))


def _autocast(run: Run) -> Run:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bf16())(run)


def _torch_compile(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Run:
    from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0

    for layer in module.modules():
        if isinstance(layer, Attention):
            layer.fuse_projections()
            layer.set_processor(FusedAttnProcessor2_0())
    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    compiled = _autocast(torch.compile(module, fullgraph=True, dynamic=False))
    return torch._inductor.config.patch(freezing=True)(compiled)


def _ipex_optimize(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Run:
    return _autocast(_optimised(module, inputs))


def _ipex_traced(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Run:
    trace = _autocast(functools.partial(torch.jit.trace, strict=False, check_trace=False))
    frozen = torch.jit.freeze(trace(_optimised(module, inputs), inputs))
    for _ in range(2):  # TorchScript fuses operators only after it has profiled them.
        frozen(*inputs)
    return frozen


def _optimised(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> nn.Module:
    """Without a sample, IPEX packs for another size, and repacks on every call."""
    import intel_extension_for_pytorch as ipex

    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return ipex.optimize(
        module, torch.bfloat16 if has_bf16() else torch.float32, level="O1", sample_input=inputs
    )


def _ddpm(plan: Plan) -> Workload:
    return models.ddim(plan).unet, (noise(1, 3, 32, 32), torch.tensor([500]))


def _resnet(plan: Plan) -> Workload:
    side = 32 if plan.tiny else 224
    return other_models.resnet(plan), (noise(1, 3, side, side),)


def _vae_decoder(plan: Plan) -> Workload:
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained(models.vae_sources(plan)[0]).decoder, (
        noise(1, 4, 32, 32),
    )


WORKLOADS = {"DDPM step": _ddpm, "ResNet-50": _resnet, "VAE decode at 256x256": _vae_decoder}
_BY_HAND = {
    "inductor": {"torch.compile": _torch_compile},
    "ipex": {"ipex.optimize": _ipex_optimize, "ipex.optimize, traced": _ipex_traced},
}
