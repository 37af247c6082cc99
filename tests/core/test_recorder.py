"""What a trace makes of in-place operators and autocast."""

import cProfile
import random
import sys

import pytest
import torch
from torch import nn

import accel
from tests.models import Applying

VIEWS = [
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[-1],
    lambda x: x[None],
    lambda x: x.transpose(0, -1),
    lambda x: x.flatten(),  # A view of some, and a copy of others.
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x.unbind(0)[0],
    lambda x: x.diagonal(0, 0, -1) if x.ndim > 1 else x,
    lambda x: x.float(),
    lambda x: x.detach(),
    lambda x: x + 1,
]
WRITES = [
    lambda x, y: x.mul_(2),
    lambda x, y: x.add_(y.sum()),
    lambda x, y: x.copy_(y.mean().double()),
    lambda x, y: x.clamp_(max=0.5),
    lambda x, y: x.masked_fill_(x > y.mean(), -1.0),
    lambda x, y: x.__setitem__(0, 3.0),
    lambda x, y: x.__setitem__(x < 0.3, 7.0),
    lambda x, y: torch.sin(x + y.max(), out=x),
    lambda x, y: x.unsqueeze_(0),
    lambda x, y: x.transpose_(0, -1),
]


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, x):
        tensors = [x * 2, x.t() - 1]
        for is_view, number, first, second in self.steps:
            a, b = tensors[first % len(tensors)], tensors[second % len(tensors)]
            if not is_view:
                WRITES[number % len(WRITES)](a, b)
            elif (made := VIEWS[number % len(VIEWS)](a)).ndim and made.numel():
                tensors.append(made)
        return [each.clone() for each in tensors]


@pytest.mark.parametrize("seed", range(30))
def test_writes_through_views_reach_every_tensor_that_shares_the_memory(seed):
    draw = random.Random(seed)
    steps = [(draw.random() < 0.6, *draw.sample(range(999), 3)) for _ in range(16)]
    model = accel.compile(Program(steps), "eager", precision="fp32", strict=True)
    for x in torch.rand(2, 5, 6):
        torch.testing.assert_close(model(x), Program(steps)(x))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda y: y[0].expand(3, 4)[1].mul_(2), "share memory"),
        (lambda y: y.unfold(1, 2, 1)[:, 1].mul_(2), "share memory"),
        (lambda y: y.copy_(torch.sum(y, 0, out=y[0].long())), "dtype from `out`"),
        (lambda y: y.copy_(torch.neg(y[0], out=y * 1).sum()), "changes the size"),
    ],
)
def test_a_write_that_a_graph_would_get_wrong_is_refused(write, reason):
    def function(x):
        write(y := x * 3)
        return y

    model = accel.compile(Applying(function), "eager", precision="fp32")
    with torch.no_grad(), pytest.warns(accel.FallbackWarning, match=reason):
        for x in torch.zeros(4, 4), torch.rand(4, 4):  # A check on zeros would pass.
            torch.testing.assert_close(model(x), function(x))


def test_a_diagonal_is_filled():
    def function(x):
        return (x * 2).fill_diagonal_(-1)

    model = accel.compile(Applying(function), "eager", precision="fp32", strict=True)
    with torch.no_grad():
        for x in torch.rand(3, 5), torch.rand(7, 2):
            torch.testing.assert_close(model(x), function(x))


def test_autocast_reaches_the_parts_of_an_operator_that_it_passes_over():
    class Product(nn.Module):
        def forward(self, x):
            half = torch.einsum("ij,kj->ik", x, x)
            return half, torch.einsum("ij,jk->ik", half, x), torch.kron(x, x)

    model, x = accel.compile(Product(), "eager", strict=True), torch.rand(4, 8)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), Product()(x))


def test_a_call_is_compiled_under_a_profiler_which_then_goes_on():
    def later():
        pass

    model, before = accel.compile(nn.Linear(3, 3), "eager", strict=True), sys.gettrace()
    with torch.no_grad(), cProfile.Profile() as profile:
        model(torch.ones(11, 3))
        assert sys.gettrace() is before
        later()
    assert later.__code__ in [entry.code for entry in profile.getstats()]
