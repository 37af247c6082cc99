"""Rotary embeddings, in the spellings that models use, run on our kernels."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.backends.tvm.harness import NO_TEMPLATES, Lambda


def stacked(x, cos, sin):
    cos, sin = (table.repeat_interleave(2, -1) for table in (cos, sin))
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * cos + torch.stack([-imaginary, real], -1).flatten(-2) * sin


def stacked_after(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([cos * even - odd * sin, odd * cos + sin * even], -1).flatten(-2)


def scattered(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    out = x.slice_scatter(even * sin + odd * cos, -1, 1, None, 2)
    return out.slice_scatter(even * cos - odd * sin, -1, 0, None, 2)


def in_complex(x, cos, sin):
    pairs = torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)


SPELLINGS = [stacked, stacked_after, scattered, in_complex]


def attention(rotate, heads, heads_first):
    def forward(project, gain, x, cos, sin):
        q, k, v = (each.unflatten(-1, (heads, -1)) for each in project(x).chunk(3, -1))
        q, k = (functional.rms_norm(each, gain.shape, gain, 1e-6) for each in (q, k))
        if heads_first:
            q, k = (rotate(each.transpose(1, 2), cos[:, None], sin[:, None]) for each in (q, k))
        else:
            tables = cos[:, :, None], sin[:, :, None]
            q, k = (rotate(each, *tables).transpose(1, 2) for each in (q, k))
        return functional.scaled_dot_product_attention(q, k, v.transpose(1, 2))

    return forward


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("rotate", SPELLINGS)
def test_no_step_of_pytorchs_touches_a_query(harness, rotate, heads_first):
    draw = random.Random(f"{rotate.__name__}{heads_first}")
    batch, tokens, heads, size = draw.randint(1, 3), draw.randint(2, 9), draw.randint(3, 5), 24
    layers = nn.Linear(16, 3 * heads * size), torch.rand(size) + 0.5
    angles = torch.randn(draw.choice([1, batch]), tokens, size // 2)
    inputs = torch.randn(batch, tokens, 16), angles.cos(), angles.sin()
    built = harness.check(Lambda(attention(rotate, heads, heads_first), *layers), *inputs)
    *steps, _ = built.program.plan.steps  # The last puts the result in eager's order.
    largest = max(torch.Size(step.out.shape).numel() for step in steps if step.op != "kernel")
    assert largest < batch * tokens * heads * size


def half_split(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-high, low], -1) * torch.cat([sin, sin], -1)


def partly_half_split(x, cos, sin):
    low, high = x[..., :16].unflatten(-1, (2, -1)).unbind(-2)
    cos, sin = (torch.cat([table[..., :8]] * 2, -1) for table in (cos, sin))
    return torch.cat([x[..., :16] * cos + torch.cat([-high, low], -1) * sin, x[..., 16:]], -1)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("rotate", [half_split, partly_half_split])
def test_half_split_embeddings_are_a_kernel_for_each_half(harness, rotate, heads_first):
    layers, angles = (nn.Linear(16, 3 * 4 * 24), torch.rand(24) + 0.5), torch.randn(1, 7, 12)
    inputs = torch.randn(2, 7, 16), angles.cos(), angles.sin()
    built = harness.check(Lambda(attention(rotate, 4, heads_first), *layers), *inputs)
    *steps, _ = built.program.plan.steps
    large = [x for x in steps if x.op != "kernel" and torch.Size(x.out.shape).numel() >= 2 * 7 * 32]
    # Only the channels that are not turned are copied.
    assert [x.op for x in large] == ["copy", "copy"] * (rotate is partly_half_split)
    assert built.steps.count("Pointwise") == 6


@pytest.mark.parametrize("target", [None, NO_TEMPLATES])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: torch.stack([x[..., 1::2], x[..., 1::2] * t], -1),
        lambda x, t: torch.stack([x[..., ::2] * t, (2 * x)[..., 1::2]], -1),
        lambda x, t: torch.stack([x[..., ::2] + x[..., ::2] * t, x[..., 1::2]], -1),
        lambda x, t: torch.stack([x[..., ::2] * t[:, :1], 3 * x[..., 1::2]], -1),
        lambda x, t: torch.stack([-x[..., 1::2], x[..., ::2]], 1),
        lambda x, t: x.slice_scatter(x[..., ::2] * t, -1, 1, None, 2),
        lambda x, t: x.slice_scatter(x[:, :2].sigmoid(), 1, -3, -1).slice_scatter(x[:1], 0, 1),
        lambda x, t: torch.ops.aten.copy(x, (x * 9).long()) + torch.ops.aten.copy(x, t[0, 0]),
        lambda x, t: functional.layer_norm(x.transpose(1, 2), [12], t[:2].flatten()),
        lambda x, t: t[:, :1] - torch.cat([-x[..., 7:], x[..., :3], -x[..., :4]], -1) * (x * 3),
        lambda x, t: torch.cat([-x[..., 6:], x[..., :6]], -1).sigmoid() / (x * x + 1),
        lambda x, t: torch.cat([-x[:1], x[1:]], -1) * t.repeat(1, 4),
        lambda x, t: x.unflatten(-1, (-1, 2)).flip(-1) * t[..., None],
        lambda x, t: torch.cat([x.sigmoid(), (x * x)[:, 1:].sigmoid()], 1),
    ],
)
def test_near_misses_keep_their_meaning(harness, function, target):
    harness.check(Lambda(function), torch.randn(2, 5, 3, 12), torch.randn(3, 6), target=target)
