"""One real call, flattened, with the ambient settings that decide its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from accel.capture import kv_caches
from accel.capture.numbers import kind_of
from accel.capture.rounding import HALF_DTYPES
from accel.capture.structure import Flattener
from accel.capture.timesteps import with_float_timestep
from accel.errors import UnsupportedError
from accel.guard import lora
from accel.guard.snapshot import Snapshot
from accel.guard.versions import require_plain, unusual_strides

Entry = Callable[..., Any]
DEVICE_TYPES = ("cpu", "cuda")
_LEAVES = (torch.Tensor, float, np.floating, np.signedinteger, np.uint8)


def require_unobserved() -> None:
    """Whatever watches or transforms PyTorch's operators must see them run."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise UnsupportedError("a global forward hook is registered")
    if parametrize._cache_enabled:
        raise UnsupportedError("it is called under `parametrize.cached()`")
    if (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or (
            torch._C._len_torch_function_stack()
            and not all(map(_only_sets_a_device, _get_current_function_mode_stack()))
        )
    ):
        raise UnsupportedError("it is being traced or transformed, or a torch mode is active")


def _only_sets_a_device(mode: object) -> bool:
    return type(mode) is DeviceContext and mode.device.type != "meta"


def is_leaf(value: object) -> bool:
    return isinstance(value, _LEAVES) or (type(value) is int and kind_of(value) is not None)


def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class Call:
    """`entry(module, *args, **kwargs)`, where the entry is usually the module's own `forward`.

    `leaves` are its tensors and Python numbers, followed by the adapters' scales.

    `form` leaves out sizes, and also devices, so that what is built on a CPU is found on a GPU.
    """

    def __init__(
        self, snapshot: Snapshot, args: tuple, kwargs: dict[str, Any], entry: Entry = forward
    ) -> None:
        if snapshot.folds_adapters and lora.has_unapplied_scale((*args, *kwargs.values())):
            raise UnsupportedError("it is given a LoRA scale in a way that accel cannot follow")
        self.args, self.kwargs, self.entry = args, kwargs, entry
        flattener = Flattener(is_leaf)
        arguments = with_float_timestep(snapshot.root.module, args, kwargs)
        scaler = Flattener(is_leaf)
        self.structure = (*flattener.flatten(arguments), scaler.flatten(snapshot.scales()))
        self.leaves, self.containers = flattener.leaves + scaler.leaves, flattener.containers
        kv_caches.require_empty(self.containers)
        self.tensors: list[torch.Tensor] = []
        self.firsts: dict[int, int] = {}  # Where each tensor first stands, by its `id`.
        kinds: list[object] = []
        strides = []
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                require_plain(leaf, "an input")
                if vars(leaf) and id(leaf) not in snapshot.names:
                    raise UnsupportedError(f"an input has the attribute {min(vars(leaf))}")
                self.tensors.append(leaf)
                strides.append(unusual_strides(leaf))
                first = self.firsts.setdefault(id(leaf), position)
                kinds.append((type(leaf).__name__, leaf.dtype, first, _order(strides[-1])))
            else:
                kinds.append(type(leaf).__name__)
        self.records_gradients = torch.is_grad_enabled()
        if self.records_gradients:
            require_no_gradients((*self.tensors, *snapshot.weights))
        self.autocast: dict[str, torch.dtype] = {}
        if torch._C._is_any_autocast_enabled():
            enabled = filter(torch.is_autocast_enabled, DEVICE_TYPES)
            self.autocast = {device: torch.get_autocast_dtype(device) for device in enabled}
        ambient = (*self.autocast.items(), torch.get_default_dtype())
        self.form = (entry.__name__, self.structure, tuple(kinds), ambient)
        self.shapes = tuple([tensor.shape for tensor in self.tensors])
        self.strides = tuple(strides)

    def half_dtypes(self, of_weights: Iterable[torch.dtype]) -> set[torch.dtype]:
        """The 16-bit dtypes among the weights, the inputs and autocast."""
        inputs = {tensor.dtype for tensor in self.tensors}
        return {*of_weights, *inputs, *self.autocast.values()}.intersection(HALF_DTYPES)


def require_no_gradients(tensors: Iterable[torch.Tensor]) -> None:
    if any(tensor.requires_grad for tensor in tensors):
        raise UnsupportedError(
            "gradients are being recorded; if you need none, call it under `torch.no_grad()`"
        )


def _order(strides: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return strides and tuple(sorted(range(len(strides)), key=strides.__getitem__))
