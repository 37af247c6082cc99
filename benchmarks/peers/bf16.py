"""Eager bf16: real where the processor has it, and emulated elsewhere."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from accel.machine import has_bf16
from benchmarks.peers import Forward, Peer, channels_last

BF16_LABEL = "eager bf16" if has_bf16() else "eager bf16 (emulated)"
aten = torch.ops.aten
_PRODUCTS = {
    aten.convolution,
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten._scaled_dot_product_flash_attention_for_cpu,
}


class EmulatedBf16(TorchDispatchMode):
    """Computes bf16 products in fp32 and rounds the results, as bf16 hardware does.

    PyTorch's other bf16 operators already work this way. What a bf16 model keeps in fp32, such as
    the timestep's sines, stays in fp32, so the emulation does not overstate bf16's error.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        args, kwargs = cast((args, kwargs), torch.float32)
        return cast(func(*args, **kwargs), torch.bfloat16)


def in_bf16(module: torch.nn.Module, convert: Peer = lambda module: module) -> Forward:
    """Run a bf16 copy of the module between fp32 inputs and outputs.

    The scheduler and the noise stay in fp32, so pictures differ only by the module's arithmetic.
    """
    # deepcopy takes these as already copied, and so makes no second set of fp32 weights.
    rounded = {id(weight): torch.nn.Parameter(weight.bfloat16()) for weight in module.parameters()}
    forward = convert(channels_last(copy.deepcopy(module, rounded).bfloat16()))

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), torch.bfloat16)
        with nullcontext() if has_bf16() else EmulatedBf16():
            return cast(forward(*args, **kwargs), torch.float32)

    return call


def autocast(forward: Forward) -> Forward:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bf16())(forward)


def cast(tree: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)
