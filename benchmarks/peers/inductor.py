"""`torch.compile`, set up in three ways. On a CPU, it is in bf16 where the processor has it."""

from __future__ import annotations

from typing import Any

import torch
import torch._inductor.config
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import CLIPTextModel

from accel.machine import has_bf16
from benchmarks.peers import Forward, channels_last
from benchmarks.peers.bf16 import autocast, in_bf16


def frozen(module: nn.Module) -> Forward:
    return in_bf16(module, _compile) if has_bf16() else _compile(module)


def with_fused_qkv(module: nn.Module) -> Forward:
    for layer in module.modules():
        if isinstance(layer, Attention):
            layer.fuse_projections()
            layer.set_processor(FusedAttnProcessor2_0())
    return autocast(_compile(channels_last(module)))


def max_autotune(module: nn.Module) -> Forward:
    # A pipeline keeps the text encoder's first result, which a CUDA graph would overwrite.
    mode = "max-autotune" + "-no-cudagraphs" * isinstance(module, CLIPTextModel)
    return torch.compile(channels_last(module).forward, mode=mode, dynamic=False)


def _compile(module: nn.Module) -> Forward:
    torch._inductor.config.freezing = True
    compiled = torch.compile(module.forward, dynamic=False)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Strides change from step to step once the UNet answers in channels-last.
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.contiguous, (args, kwargs))
        return compiled(*args, **kwargs)

    return call
