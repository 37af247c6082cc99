"""Casts to 16 bits whose rounding is part of what a model computes."""

import copy
import math

import pytest
import torch
from torch import nn

import accel
from tests.contract.pairs import distance
from tests.core.programs import same_as_eager
from tests.models import Applying


@pytest.mark.parametrize("backend", ["eager", "tvm", "inductor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_cast_and_back_gives_eagers_bits(backend, dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(40, 50, generator=generator) * 10.0 ** torch.linspace(-12, 12, 40)[:, None]
    x[0, :9] = torch.tensor([0, 999, 257, 259, 2049, 65519, 65520, -math.inf, 1e-39])
    model = accel.compile(
        Applying(lambda x: x.to(dtype).float()), backend, precision="fp32", strict=True
    )
    assert torch.equal(model(x), x.to(dtype).float())


@pytest.mark.parametrize(
    "function",
    [
        lambda t: (t.bfloat16() * 3).float().sin(),
        lambda t: t.half().mul_(7).float().sin(),
        lambda t: t.long().to(torch.bfloat16).float().sin(),
        lambda t: torch.zeros(1, 1, dtype=torch.bfloat16).copy_(t).float().sin(),
        lambda t: t.type_as(torch.ones(1).bfloat16()).float().sin(),
    ],
)
def test_an_fp32_models_own_16_bit_steps(function):
    def program(prepare):
        model = prepare(Applying(function))
        return [model(torch.tensor([[t]])) for t in (1.0, 999.0)]

    assert same_as_eager(program, "tvm").refusals == 0


class Timed(nn.Linear):
    """Reads its timestep as Flux does."""

    def forward(self, x, timestep):
        hidden = super().forward(x)
        return hidden * (timestep.to(hidden.dtype) * 1000).float().sin().to(hidden.dtype)


@pytest.mark.parametrize("first", [0.5, 0.977])
@torch.no_grad()
def test_a_16_bit_model_rounds_its_timestep(first):
    plain, x = Timed(8, 8).bfloat16(), torch.randn(3, 8).bfloat16()
    model = accel.compile(copy.deepcopy(plain), "tvm", strict=True)
    for timestep in torch.tensor([[first], [0.813]]):
        assert distance(model(x, timestep), plain(x, timestep)) < 1e-2
    assert accel.report(model)["model"].precision == "auto"
