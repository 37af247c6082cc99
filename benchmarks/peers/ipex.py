"""`ipex.optimize`, in bf16 where the processor has it."""

from __future__ import annotations

import torch
from torch import nn

from accel.machine import has_bf16
from benchmarks.peers import Forward, channels_last
from benchmarks.peers.bf16 import autocast


def optimised(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Forward:
    return autocast(_optimise(module, inputs))


def frozen(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Forward:
    trace = autocast(torch.jit.trace)
    module = trace(_optimise(module, inputs), inputs, strict=False, check_trace=False)
    module = torch.jit.freeze(module)
    for _ in range(2):  # TorchScript fuses operators only after it has profiled them.
        module(*inputs)
    return module


def _optimise(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> nn.Module:
    """Without a sample, IPEX packs for another size, and repacks on every call."""
    import intel_extension_for_pytorch as ipex

    dtype = torch.bfloat16 if has_bf16() else torch.float32
    return ipex.optimize(channels_last(module), dtype, level="O1", sample_input=inputs)
