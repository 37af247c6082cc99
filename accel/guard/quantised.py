"""Weights that a layer decodes on each call: GGUF's, torchao's, and those cast layer by layer.

A graph sees the decoded weight, as a plain one. The guard follows the tensors that encode it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel.guard import gguf_blocks, origins
from accel.guard.versions import take_over
from accel.guard.watch import Watch
from accel.model import swap
from accel.protocol import Affine, Encoded

_GGUF, _CASTING = "diffusers.quantizers.gguf.utils", "diffusers.hooks.layerwise_casting"
_FOR_INPUTS = ("act_quant_kwargs", "act_pre_scale", "act_mapping_type", "activation_quantization")
_storage_of = torch._C._storage_address  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Encoding:
    """`stored` is what code outside the layer sees, unless that too sees the decoded weight."""

    encoded: Encoded
    decode: Callable[[], Tensor]
    outline: Tensor
    stored: Tensor | None = None


class Outline(Tensor):
    """A decoded weight's shape, dtype and device, with no values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, shape: Any, dtype: torch.dtype) -> Tensor:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise TypeError("a quantised weight has no values until it is decoded")


def encoding_of(layer: nn.Module, name: str, tensor: Tensor, watch: Watch) -> Encoding | None:
    """Only on the CPU: on a GPU, a decoded copy would take the memory that it is meant to save."""
    if type(tensor) in (Tensor, nn.Parameter):
        if not ((hook := casting_hook(layer)) and name in layer._parameters):
            return None
        watch.probe(lambda: (tensor.dtype, tensor.device, tensor.shape))
        dtype = hook.compute_dtype
        encoded = Encoded(str(tensor.dtype).removeprefix("torch."), (tensor,))
        outline = Outline.of(tensor.shape, dtype)
        return Encoding(encoded, lambda: tensor.detach().to(dtype), outline, tensor)
    if not tensor.is_cpu or name != "weight":
        return None
    watch.container(vars(tensor))
    if _is(layer, _GGUF, "GGUFLinear") and _is(tensor, _GGUF, "GGUFParameter"):
        return _gguf(layer, tensor, watch)
    if type(layer) in (nn.Linear, nn.Embedding) and (encoding := torchao_encoding(tensor)):
        watch.type_of(tensor)
        watch.dict_of(tensor)  # `Module.to` swaps the contents of two tensors.
        return encoding
    return None


def _gguf(layer: Any, tensor: Any, watch: Watch) -> Encoding | None:
    if (dtype := layer.compute_dtype) is None:
        return None

    def place() -> object:
        with torch._C.DisableTorchFunctionSubclass():
            return _storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()

    watch.probe(place)
    stored = nn.Parameter(tensor.as_tensor(), requires_grad=False)
    vars(stored).update(vars(tensor))
    dequantise = sys.modules[_GGUF].dequantize_gguf_tensor
    encoded = gguf_blocks.encoded(tensor.quant_type.name, stored)
    outline = Outline.of(tensor.quant_shape, dtype)
    return Encoding(encoded, lambda: dequantise(tensor).to(dtype), outline, stored)


def take_over_dequantised(model: nn.Module) -> None:
    """transformers decodes a GGUF file into NumPy's arrays, which every call would have to hash.

    It keeps none of them, so the weights can move.
    """
    if type(vars(model).get("hf_quantizer")).__name__ == "GgufHfQuantizer":
        for weight in model.parameters():
            if type(weight) is nn.Parameter and weight.is_cpu and weight.is_floating_point():
                take_over(weight)


def torchao_encoding(tensor: Any) -> Encoding | None:
    """None unless only the weight is quantised, and not the layer's inputs too."""
    if origins.package_of(type(tensor)) != "torchao":
        return None
    if any(vars(tensor).get(name) is not None for name in _FOR_INPUTS):
        return None
    kind = type(tensor).__name__
    affine: Callable[..., Affine]
    if kind == "Int4OpaqueTensor":
        name, affine, parts = "int4", _unpack_int4, [tensor.qdata, tensor.scale_and_zero]
    elif kind in ("Int8Tensor", "IntxUnpackedToInt8Tensor"):
        name, affine, parts = "int8", _unpack_int8, [tensor.qdata, tensor.scale]
        # An `Int8Tensor`'s product leaves out the zero point of whole rows.
        is_grouped = kind != "Int8Tensor" or tensor.block_size[-1] < tensor.shape[-1]
        parts += [tensor.zero_point] if is_grouped and tensor.zero_point is not None else []
    else:
        return None
    if tensor.ndim != 2 or tensor.block_size[0] not in (1, len(tensor)):
        return None
    group = tensor.block_size[1]
    encoded = Encoded(name, tuple(parts), functools.partial(affine, group, *parts), group)
    return Encoding(
        encoded, functools.partial(_decode, encoded), Outline.of(tensor.shape, tensor.dtype)
    )


def _decode(encoded: Encoded) -> Tensor:
    assert encoded.affine
    values, scales, offsets = encoded.affine()
    grouped = values.reshape(*scales.shape, -1)
    return (grouped * scales[..., None]).add_(offsets[..., None]).flatten(1)


def _unpack_int8(group: int, data: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Affine:
    groups = data.shape[1] // group
    scales = scales.float().reshape(-1, groups).expand(len(data), groups)
    return Affine(data, scales, -scales * (0 if zeros is None else zeros.reshape(-1, groups)))


def _unpack_int4(group: int, data: Tensor, scales_and_offsets: Tensor) -> Affine:
    """Undo `_convert_weight_to_int4pack_for_cpu`, for which PyTorch has no operator.

    Rows go in blocks, stored as [channel][byte]. A byte has two rows: half a block apart in a whole
    block with AVX, and otherwise neighbours.
    """
    vectors = torch.backends.cpu.get_cpu_capability()
    size, blocks = 64 if vectors == "AVX512" else 32, []
    for block in data.split(size):
        pairs = block.reshape(2 * data.shape[1], -1).T
        nibbles = torch.stack([pairs & 15, pairs >> 4])
        is_apart = len(block) == size and vectors.startswith("AVX")
        blocks.append((nibbles if is_apart else nibbles.transpose(0, 1)).flatten(0, 1))
    values = torch.cat(blocks).contiguous().view(torch.int8) - 8
    return Affine(values, *scales_and_offsets.float().permute(2, 1, 0))


def casting_hook(layer: nn.Module) -> Any:
    """diffusers' hook for layerwise casting, if a layer on the CPU has that and no other."""
    hook = _sole_hook(layer, "LayerwiseCastingHook")
    tensors = layer._parameters.values() if hook else ()
    is_stored = all(x is None or (x.is_cpu and x.dtype == hook.storage_dtype) for x in tensors)
    return hook if is_stored and not (layer._modules or layer._buffers) else None


def hooked_state(layer: nn.Module) -> dict[str, object]:
    """What layerwise casting sets on an adapter during each call."""
    is_hooked = _sole_hook(layer, "PeftInputAutocastDisableHook")
    return {"cast_input_dtype_enabled": False} if is_hooked else {}


def is_cast(layer: nn.Module) -> bool:
    """Whether layerwise casting is all that has changed its `forward`."""
    return bool(casting_hook(layer) or hooked_state(layer))


def has_encoded_weight(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")
    return weight is not None and encoding_of(layer, "weight", weight, Watch()) is not None


def watch_hook(layer: nn.Module, watch: Watch) -> None:
    registry: Any = layer._diffusers_hook
    for part in (*registry.hooks.values(), *registry._fn_refs):
        watch.container(vars(part))


def _sole_hook(layer: nn.Module, kind: str) -> Any:
    registry, forward = vars(layer).get("_diffusers_hook"), vars(layer).get("forward")
    if registry is None or len(registry.hooks) != 1 or type(forward) is not functools.partial:
        return None
    [hook], [chain] = registry.hooks.values(), registry._fn_refs
    # A deep copy's `forward` still calls the original's chain.
    calls = [cell.cell_contents for cell in getattr(forward.func, "__closure__", None) or ()]
    is_plain = swap.is_unpatched(layer, chain.original_forward or chain.forward)
    return hook if _is(hook, _CASTING, kind) and calls == [chain] and is_plain else None


def _is(value: object, module: str, name: str) -> bool:
    return (type(value).__module__, type(value).__name__) == (module, name)
