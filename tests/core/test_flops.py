"""The count for a graph's operators, and the profiler's, against the definitions."""

import pytest
import torch
from torch import nn, ones
from torch.nn import functional as f

import accel
from accel import flops
from tests import models

sdpa = f.scaled_dot_product_attention
OFFSETS = torch.tensor([3, 8], dtype=torch.int32)


def halves(*shape):
    return ones(shape, dtype=torch.bfloat16)


def fused_attention(x):
    weights = ones(24, 8), ones(24), ones(8, 8), ones(8)
    return torch._native_multi_head_attention(x, x, x, 8, 2, *weights)[0]


def fused_encoder_layer(x):
    attention, norms = (ones(24, 8), ones(24), ones(8, 8), ones(8)), [ones(8)] * 4
    dense = ones(6, 8), ones(6), ones(8, 6), ones(8)
    return torch._transformer_encoder_layer_fwd(
        x, 8, 2, *attention, True, True, 1e-5, *norms, *dense
    )


# What is called, its input, and its multiply-adds.
CASES = {
    "bmm": (lambda x: x.bmm(ones(2, 4, 5)), ones(2, 3, 4), 120),
    "one operand twice": (lambda x: x @ x, ones(2, 3, 3), 54),
    "broadcast": (lambda x: x @ ones(7, 1, 4, 5), ones(2, 3, 4), 840),
    "einsum": (lambda x: torch.einsum("ti,eio->teo", x, ones(2, 4, 5)), ones(3, 4), 120),
    "tensordot": (lambda x: torch.tensordot(x, ones(3, 4, 5)), ones(2, 3, 4), 120),
    "addbmm": (lambda x: torch.addbmm(ones(3, 5), x, ones(2, 4, 5)), ones(2, 3, 4), 120),
    "baddbmm": (lambda x: torch.baddbmm(ones(5), x, ones(2, 4, 5)), ones(2, 3, 4), 120),
    "matrix and vector": (lambda x: x @ ones(4), ones(3, 4), 12),
    "addmv": (lambda x: torch.addmv(ones(3), x, ones(4)), ones(3, 4), 12),
    "linear to a number": (lambda x: f.linear(x, ones(4)), ones(3, 4), 12),
    "dot": (lambda x: x @ x, ones(4), 4),
    "vecdot": (lambda x: torch.linalg.vecdot(x, ones(3, 4)), ones(4), 12),
    "power": (lambda x: torch.linalg.matrix_power(x, 4), ones(3, 3), 54),
    "cdist": (lambda x: torch.cdist(x, ones(5, 4)), ones(3, 4), 60),
    "bilinear": (lambda x: f.bilinear(x, ones(3, 5), ones(2, 4, 5)), ones(3, 4), 120),
    "integers": (lambda x: torch._int_mm(x, ones(8, 8).char()), ones(32, 8).char(), 2048),
    "grouped rows": (
        lambda x: torch._grouped_mm(x, halves(2, 16, 8), OFFSETS),
        halves(8, 16),
        1024,
    ),
    "grouped batch": (lambda x: torch._grouped_mm(x, halves(2, 16, 8)), halves(2, 8, 16), 2048),
    "depthwise": (nn.Conv2d(4, 4, 3, groups=4), ones(1, 4, 5, 5), 9 * 36),
    "same padding": (nn.Conv1d(2, 3, 3, padding="same"), ones(2, 5), 5 * 18),
    "3-D": (nn.Conv3d(2, 3, 2), ones(1, 2, 3, 3, 3), 8 * 48),
    "transposed": (nn.ConvTranspose2d(2, 3, 2, stride=2), ones(1, 2, 3, 3), 9 * 24),
    "transposed 3-D": (nn.ConvTranspose3d(2, 3, 2), ones(2, 3, 3, 3), 27 * 48),
    "time first": (lambda x: torch.conv_tbc(x, ones(2, 4, 3), ones(3)), ones(5, 2, 4), 8 * 24),
    "attention, no heads": (lambda x: sdpa(x, x, x), ones(2, 5, 8), 2 * 25 * 16),
    "attention, shared keys": (
        lambda x: sdpa(x, x[:, :2], x[:, :2], enable_gqa=True),
        ones(1, 4, 5, 8),
        4 * 25 * 16,
    ),
    "attention, CPU's kernel": (
        lambda x: torch._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0],
        ones(1, 2, 5, 8),
        800,
    ),
    "attention, fused layer": (fused_attention, ones(1, 5, 8), 25 * 16 + 5 * 256),
    "fused encoder layer": (fused_encoder_layer, ones(1, 5, 8), 25 * 16 + 5 * (256 + 96)),
    "LSTM": (nn.LSTM(4, 3), ones(5, 2, 4), 10 * 4 * 3 * 7),
    "GRU, both ways": (nn.GRU(4, 3, bidirectional=True), ones(5, 2, 4), 10 * 2 * 3 * 3 * 7),
    "RNN, two layers": (nn.RNN(4, 3, 2), ones(5, 2, 4), 10 * 3 * (7 + 6)),
    "LSTM cell": (nn.LSTMCell(4, 3), ones(2, 4), 2 * 4 * 3 * 7),
    "no product": (lambda x: (x * x).softmax(0).to("cpu", torch.int32), ones(3, 4), 0),
}


@pytest.mark.parametrize(("function", "x", "multiply_adds"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_every_product_is_counted(function, x, multiply_adds):
    model, total = models.Applying(function), 0
    for node in torch.export.export(model, (x,), strict=False).graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            values = torch.fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            total += flops.of_call(node.target, *values)
    assert total == 2 * multiply_adds

    name = "input" if isinstance(function, nn.Module) else "x"
    assert sum(row.flops for row in accel.profile(model, example={name: x}, runs=1).rows) == total
