"""Ways to quantise a model in place, as its loader would have."""

import pytest
import torch
from torch import nn

# Where each format's blocks hold fp16 scales, and a size for those that gives weights near 0.1.
_SCALES = {"Q4_0": ([0], 2e-2), "Q8_0": ([0], 1e-3), "Q6_K": ([104], 1e-4)}


def _gguf_utils():
    pytest.importorskip("gguf")
    return pytest.importorskip("diffusers.quantizers.gguf.utils")


def random_gguf(kind, rows, length):
    """Random bits, since the gguf package cannot quantise to the K formats."""
    utils = _gguf_utils()
    quant_type = utils.gguf.GGMLQuantizationType[kind]
    values, size = utils.GGML_QUANT_SIZES[quant_type]
    blocks = torch.randint(0, 256, (rows * length // values, size), dtype=torch.uint8)
    places, scale = _SCALES.get(kind, ([0, 1], 3e-4))
    blocks.view(torch.float16)[:, places] = (scale * torch.randn(len(blocks), len(places))).half()
    return utils.GGUFParameter(blocks.view(rows, -1), quant_type=quant_type)


def decode_gguf(weight):
    return _gguf_utils().dequantize_gguf_tensor(weight)


def gguf(model):
    """Q4_1 has no kernel of ours, and goes through diffusers' decoder."""
    utils = _gguf_utils()
    layers = [(name, x) for name, x in model.named_modules() if type(x) is nn.Linear]
    for number, (name, old) in enumerate(layers):
        if old.in_features % 32 == 0:
            kind = utils.gguf.GGMLQuantizationType["Q4_0" if number % 3 else "Q4_1"]
            data = utils.gguf.quants.quantize(old.weight.detach().float().clone().numpy(), kind)
            sizes = old.in_features, old.out_features
            new = utils.GGUFLinear(*sizes, compute_dtype=old.weight.dtype).eval()
            new.weight = utils.GGUFParameter(torch.from_numpy(data), quant_type=kind)
            new.bias = old.bias
            model.set_submodule(name, new)


def _torchao(model, config):
    def fits(layer, name):
        return type(layer) is nn.Linear and layer.in_features % 32 == layer.out_features % 16 == 0

    pytest.importorskip("torchao.quantization").quantize_(model, config, fits)


def int8(model):
    _torchao(model, pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())


def int4(model):
    formats = pytest.importorskip("torchao.prototype.quantization.int4")
    _torchao(model, formats.PrototypeInt4WeightOnlyConfig(group_size=32))


def int4_in_bytes(model):
    ao = pytest.importorskip("torchao.quantization")
    _torchao(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC))


def fp8(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, model.dtype)
