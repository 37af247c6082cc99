"""Rows that nothing reads, copies between products, and a second place for a residual."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.backends.tvm.harness import Built, Lambda


def attend(qkv, mask=None):
    q, k, v = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in qkv)
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def block(then) -> Lambda:
    def forward(project, out, norm, up, down, x, mask):
        x = x + out(attend(project(x).chunk(3, -1), mask))
        value, gate = up(norm(x)).chunk(2, -1)
        return then(x + down(torch.cat([value * functional.gelu(gate), x], -1)), x)

    sizes = (32, 96), (32, 32), (32, 64), (64, 32)
    project, out, up, down = (nn.Linear(*size) for size in sizes)
    return Lambda(forward, project, out, nn.LayerNorm(32), up, down)


def rows(built: Built) -> list[int]:
    return [step.out.shape[1] for step in built.program.plan.steps if step.attrs.get("flops")]


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda y, x: y[:, 0], [20, 1, 1, 1, 1]),
        (lambda y, x: y[:, 13:] * 2, [20, 7, 7, 7, 7]),
        (lambda y, x: [y[:, 13:], x], [20, 20, 20, 7, 7]),
        (lambda y, x: [y[:, 13:], x[:, :7]], [20, 20, 20, 7, 7]),
        (lambda y, x: [y[:, :7], y[:, 13:]], [20] * 5),
        (lambda y, x: [y[1:], y[1:, 2:9, 3:]], [20] * 5),
    ],
)
def test_only_the_rows_that_are_read_are_computed(harness, then, expected):
    built = harness.check(block(then), torch.randn(6, 20, 32), torch.randn(6, 1, 20, 20))
    assert rows(built) == expected


def test_joint_attention_copies_nothing(harness):
    def forward(first, second, x, text):
        pairs = zip(first(x).chunk(3, -1), second(text).chunk(3, -1), strict=True)
        return attend([torch.cat(pair, 1) for pair in pairs])

    module = Lambda(forward, nn.Linear(32, 96), nn.Linear(16, 96))
    built = harness.check(module, torch.randn(2, 20, 32), torch.randn(2, 7, 16))
    assert built.steps == ["Gemm", "Gemm", "PackKeys", "Attention"]


def test_a_large_copy_of_rows_is_a_kernel(harness):
    module = Lambda(lambda x: torch.cat([x[:, :, 40:], x[:, 1:, :-40]], 1))
    assert harness.check(module, torch.randn(2, 700, 141)).steps == ["Pointwise"] * 2


@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_result_replaces_its_residual_unless_that_is_still_read(harness, is_read_later):
    def forward(first, second, third, last, x):
        residual = first(x)
        y = third(second(residual).relu()) + residual
        return last(y) + last(residual) if is_read_later else last(y)

    module = Lambda(forward, *(nn.Conv2d(19, 19, 3, padding=1) for _ in range(4)))
    plan = harness.check(module, torch.randn(2, 19, 9, 11)).program.plan
    first, _, third, *_ = (plan.buffers[x.out.buffer].at for x in plan.steps if x.op == "kernel")
    assert (first == third) != is_read_later
